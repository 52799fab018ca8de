"""A preference loss of the caller's own, in eager, around a wrapped model, and captured together with the model."""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from workloads import small_llama, tokens

from ortmodule import ORTFunction, ORTModule

WARM_UP = 3


def preference_loss(net, batch):
    ids = batch["input_ids"]
    logits = net(input_ids=ids, attention_mask=batch["attention_mask"]).logits[:, :-1]
    each = logits.float().log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)
    chosen, rejected = (each * batch["answer"][:, 1:]).sum(1).chunk(2)
    return -F.logsigmoid(0.01 * (chosen - rejected)).mean()


def preferences(step):
    """Two pairs of padded texts. The second half of each is its answer."""
    ids, mask, _ = tokens(step, 4, 48, 128, 49152)
    answer = (torch.arange(ids.shape[1]) >= mask.sum(1, keepdim=True) // 2) & mask.bool()
    return dict(input_ids=ids, attention_mask=mask, answer=answer)


def seconds_of(loss_of, net, batch, bf16):
    net.zero_grad()
    start = time.perf_counter()
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = loss_of(net, batch)
    loss.backward()
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--bf16", action="store_true", help="run under bfloat16 autocast")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = ORTModule(small_llama())
    sides = {
        "eager": (preference_loss, model.module),
        "wrapped": (preference_loss, model),
        "captured": (ORTFunction(preference_loss), model),
    }
    steps = [
        {name: seconds_of(*side, preferences(step), args.bf16) for name, side in sides.items()}
        for step in range(WARM_UP + args.steps)
    ][WARM_UP:]
    for name in sides:
        speed = statistics.median(step["wrapped"] / step[name] for step in steps)
        print(f"{name:9} {1e3 * statistics.median(step[name] for step in steps):6.0f} ms {speed:6.2f} of wrapped speed")
