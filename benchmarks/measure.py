#!/usr/bin/env python3
"""Measure forward + backward of the workloads under several wrappers, side by side.

    measure.py speed  [WORKLOAD ...] [--with eager,compile,ortmodule] [--bf16] [--rows N] [--device cuda]
    measure.py memory [WORKLOAD ...] [the same options]

speed   The wrappers take turns on the same batches in one process. Each figure is the median over the steps
        of eager time / wrapper time, after a warm-up on other batches. `first` is the first call, in seconds.
memory  One process for each wrapper, on batches with four times the rows. Peak resident memory (CUDA: peak
        allocated) of a step after the warm-up, above what the process held before wrapping, less the gradients.
        Buffers kept between steps count, and so does the compiler itself.

Wrappers: eager, compile (torch.compile), ortmodule, ortmodule-loss (only the loss is asked for), and
legacy (onnxruntime-training). Fallback to eager is switched off,
so a model that a wrapper cannot run shows as an error.
"""

import argparse
import copy
import ctypes
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

os.environ.setdefault("ORTMODULE_FALLBACK_POLICY", "FALLBACK_DISABLE")

import torch
from workloads import WORKLOADS

WARM_UP = 3


def wrap(name, model):
    if name == "eager":
        return model
    if name == "compile":
        return torch.compile(model)
    if name == "legacy":
        from onnxruntime.training.ortmodule import ORTModule
    else:
        from ortmodule import ORTModule
    return ORTModule(model, outputs=["loss"]) if name == "ortmodule-loss" else ORTModule(model)


def build(workload, args):
    torch.manual_seed(0)
    model, batch = WORKLOADS[workload]()

    def placed(step):
        return {key: torch.cat([value] * args.rows).to(args.device) for key, value in batch(step).items()}

    return model.to(args.device).train(), placed


def timed_step(model, inputs, args):
    wait = torch.cuda.synchronize if args.device == "cuda" else lambda: None
    model.zero_grad()
    wait()
    start = time.perf_counter()
    with torch.autocast(args.device, torch.bfloat16, enabled=args.bf16):
        loss = model(**inputs)["loss"]
    loss.backward()
    wait()
    elapsed = time.perf_counter() - start
    if not loss.isfinite():
        raise ArithmeticError(f"the loss is {loss.item()}")
    return elapsed


def speed(workload, args):
    model, batch = build(workload, args)
    runners, row = {}, {}
    for name in dict.fromkeys(["eager", *args.wrappers]):
        try:
            runner = wrap(name, copy.deepcopy(model))
            warm_up = [timed_step(runner, batch(step), args) for step in range(WARM_UP)]
        except Exception as error:
            row[name] = {"error": f"{type(error).__name__}: {error}"[:200]}
        else:
            runners[name] = runner
            row[name] = {"first": round(warm_up[0], 2), "warm_up": round(sum(warm_up), 2)}
    times = {name: [] for name in runners}
    deadline = time.perf_counter() + 2
    step = WARM_UP
    while step < WARM_UP + args.steps or time.perf_counter() < deadline:
        inputs = batch(step)
        for name, runner in runners.items():
            times[name].append(timed_step(runner, inputs, args))
        step += 1
    for name, own in times.items():
        row[name]["ms"] = round(1e3 * statistics.median(own), 2)
        row[name]["speedup"] = round(statistics.median(e / t for e, t in zip(times["eager"], own)), 2)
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
        command += ["--rows", str(args.rows)] + ["--bf16"] * args.bf16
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
    parser.add_argument("what", choices=["speed", "memory", "peak"])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--with", dest="wrappers", type=lambda text: text.split(","), default=["eager", "ortmodule"])
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rows", type=int, help="multiply the rows of every batch (speed: 1, memory: 4)")
    parser.add_argument("--bf16", action="store_true", help="run under bfloat16 autocast")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    args.rows = args.rows or (1 if args.what == "speed" else 4)
    if args.what == "peak":
        print(peak_bytes(args.workloads[0], args.wrappers[0], args))
        return
    for workload in args.workloads:
        torch.compiler.reset()
        row = (speed if args.what == "speed" else memory)(workload, args)
        print(json.dumps({"workload": workload, **row}), flush=True)


if __name__ == "__main__":
    main()
