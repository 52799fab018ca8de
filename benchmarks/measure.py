#!/usr/bin/env python3
"""Measure forward + backward of the workloads under several wrappers, side by side.

    measure.py speed  [WORKLOAD ...] [--with eager,compile,ortmodule] [--bf16] [--dense] [--rows N] [--device cuda]
    measure.py start  [WORKLOAD ...] [the same options]
    measure.py memory [WORKLOAD ...] [the same options]

speed   The wrappers take turns on the same batches in one process. Each figure is the median over the steps
        of eager time / wrapper time, after a warm-up on other batches. `first` is the first call, in seconds,
        and `warm_up` the first three. `share_of_peak` is the rate at which the wrapper gets through eager's matrix
        products and convolutions, over the best rate measured for one large product. Skipped work counts as done.
start   The warm-up alone.
memory  One process for each wrapper, on batches with four times the rows. Peak resident memory (CUDA: peak
        allocated) of a step after the warm-up, above what the process held before wrapping, less the gradients.
        Buffers kept between steps count, and so does the compiler itself.

Wrappers: eager, compile (torch.compile), ortmodule and ortmodule-loss (only the loss is asked for).
Fallback to eager is switched off, so a model that a wrapper cannot run shows as an error, and the exit
status is 1. The workloads of `field.py` run when they are named.
"""

import argparse
import copy
import ctypes
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

os.environ.setdefault("ORTMODULE_FALLBACK_POLICY", "FALLBACK_DISABLE")

import torch
from jobs import job
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from workloads import WORKLOADS

WARM_UP = 3


def wrap(name, model):
    if name == "eager":
        return model
    if name == "compile":
        return torch.compile(model)
    from ortmodule import ORTModule

    return ORTModule(model, outputs=["loss"]) if name == "ortmodule-loss" else ORTModule(model)


def without_padding(inputs):
    """The same shapes, with every token real and labelled."""
    if not {"attention_mask", "labels"} <= inputs.keys():
        return inputs
    return inputs | {"attention_mask": torch.ones_like(inputs["attention_mask"]), "labels": inputs["labels"].abs()}


def build(workload, args):
    torch.manual_seed(0)
    model, batch, loss = job(workload, args.depth)

    def placed(step):
        """A function from the model to this step's loss."""
        inputs = without_padding(batch(step)) if args.dense else batch(step)
        inputs = {key: torch.cat([value] * args.rows).to(args.device) for key, value in inputs.items()}
        return lambda net: loss(net, inputs)

    return model.to(args.device).train(), placed


def timed_step(model, loss_of, args):
    wait = torch.cuda.synchronize if args.device == "cuda" else lambda: None
    model.zero_grad()
    wait()
    begin = time.perf_counter()
    with torch.autocast(args.device, torch.bfloat16, enabled=args.bf16):
        loss = loss_of(model)
    loss.backward()
    wait()
    elapsed = time.perf_counter() - begin
    if not loss.isfinite():
        raise ArithmeticError(f"the loss is {loss.item()}")
    return elapsed


def warmed_up(model, batch, names, args):
    runners, row = {}, {}
    for name in dict.fromkeys(names):
        try:
            runner = wrap(name, copy.deepcopy(model))
            warm_up = [timed_step(runner, batch(step), args) for step in range(WARM_UP)]
        except Exception as error:
            row[name] = {"error": f"{type(error).__name__}: {error}"[:200]}
        else:
            runners[name] = runner
            row[name] = {"first": round(warm_up[0], 2), "warm_up": round(sum(warm_up), 2)}
    return runners, row


def start(workload, args):
    return warmed_up(*build(workload, args), args.wrappers, args)[1]


def peak_rate(args):
    """Operations a second of the faster of torch's and our own product of two large matrices."""
    from ortmodule_kernels.matmul import matmul

    a, b = torch.randn(2, 2048, 2048, device=args.device, dtype=torch.bfloat16 if args.bf16 else torch.float32)
    seconds = []
    for multiply in [torch.matmul] * 2 + [matmul] * 6:
        begin = time.perf_counter()
        multiply(a, b)[0, 0].item()
        seconds.append(time.perf_counter() - begin)
    return 2 * 2048**3 / min(seconds)


def operations(model, loss_of, args):
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        timed_step(model, loss_of, args)
    return counter.get_total_flops()


def speed(workload, args):
    model, batch = build(workload, args)
    runners, row = warmed_up(model, batch, ["eager", *args.wrappers], args)
    if "eager" not in runners:
        return row
    times = {name: [] for name in runners}
    deadline = time.perf_counter() + 2
    orders = itertools.cycle(itertools.permutations(runners))  # each finds the CPU's caches as the last one left them
    step = WARM_UP
    while step < WARM_UP + args.steps or time.perf_counter() < deadline:
        loss_of = batch(step)
        for name in next(orders):
            times[name].append(timed_step(runners[name], loss_of, args))
        step += 1
    # Batches differ in size, so one is counted, and its time in eager stands for its work.
    typical = times["eager"].index(statistics.median_low(times["eager"]))
    eager_share = operations(model, batch(WARM_UP + typical), args) / times["eager"][typical] / peak_rate(args)
    for name, own in times.items():
        row[name]["ms"] = round(1e3 * statistics.median(own), 2)
        row[name]["speedup"] = round(statistics.median(e / t for e, t in zip(times["eager"], own)), 2)
        row[name]["share_of_peak"] = round(eager_share * row[name]["speedup"], 2)
    return row


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def peak_bytes(workload, name, args):
    model, batch = build(workload, args)
    gradients = sum(p.numel() * p.element_size() for p in model.parameters() if p.requires_grad)
    cuda = args.device == "cuda"
    ctypes.CDLL(None).malloc_trim(0)
    before = torch.cuda.memory_allocated() if cuda else resident("RssAnon")
    runner = wrap(name, model)
    for step in range(2):
        timed_step(runner, batch(step), args)
    runner.zero_grad()
    ctypes.CDLL(None).malloc_trim(0)
    torch.cuda.reset_peak_memory_stats() if cuda else Path("/proc/self/clear_refs").write_text("5")
    timed_step(runner, batch(2), args)
    peak = torch.cuda.max_memory_allocated() if cuda else resident("VmHWM") - resident("RssFile")
    return peak - before - gradients


def memory(workload, args):
    row = {}
    for name in args.wrappers:
        command = [sys.executable, __file__, "peak", workload, "--with", name, "--device", args.device]
        command += ["--depth", str(args.depth)] if args.depth else []
        command += ["--rows", str(args.rows)] + ["--bf16"] * args.bf16 + ["--dense"] * args.dense
        # A fixed threshold makes glibc return freed tensors, so that resident memory tracks live memory.
        env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            row[name] = {"error": done.stderr.strip()[-200:]}
        else:
            row[name] = {"mb": round(int(done.stdout.split()[-1]) / 2**20)}
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "start", "memory", "peak"])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--with", dest="wrappers", type=lambda text: text.split(","), default=["eager", "ortmodule"])
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rows", type=int, help="multiply the rows of every batch (speed: 1, memory: 4)")
    parser.add_argument("--depth", type=int, help="the number of blocks of a Transformer")
    parser.add_argument("--bf16", action="store_true", help="run under bfloat16 autocast")
    parser.add_argument("--dense", action="store_true", help="batches with no padding and no ignored label")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    args.rows = args.rows or (1 if args.what in ("speed", "start") else 4)
    if args.what == "peak":
        print(peak_bytes(args.workloads[0], args.wrappers[0], args))
        return
    failed = []
    for workload in args.workloads:
        torch.compiler.reset()
        row = {"speed": speed, "start": start, "memory": memory}[args.what](workload, args)
        print(json.dumps({"workload": workload, **row}), flush=True)
        failed += [f"{workload} failed under {name}: {row[name]['error']}" for name in row if "error" in row[name]]
    if failed:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    main()
