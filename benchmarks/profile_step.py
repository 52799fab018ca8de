"""The kernels of one training step of some workloads: `profile_step.py WORKLOAD ... [--bf16] [--device cuda]`."""

import argparse

import torch
from workloads import WORKLOADS

import ortmodule

WARM_UP, TRIES = 3, 3


def profile(workload, device, bf16):
    torch.manual_seed(0)
    model, batch = WORKLOADS[workload]()
    model = ortmodule.ORTModule(model.to(device).train())

    def step(number):
        inputs = {key: value.to(device) for key, value in batch(number).items()}
        model.zero_grad()

        def run():
            with torch.autocast(device, torch.bfloat16, enabled=bf16):
                loss = model(**inputs)["loss"]
            loss.backward()

        return run

    for number in range(WARM_UP):
        step(number)()
    return min((ortmodule.explain(model).profile(step(WARM_UP)) for _ in range(TRIES)), key=lambda one: one.seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--bf16", action="store_true", help="run under bfloat16 autocast")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    for name in args.workloads:
        print(f"{name}\n{profile(name, args.device, args.bf16)}\n", flush=True)
