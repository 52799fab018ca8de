#!/usr/bin/env python3
"""Measure forward + backward of the workloads under several wrappers, side by side.

    measure.py speed  [WORKLOAD ...] [--with eager,compile,ortmodule] [--bf16] [--dense] [--rows N] [--device cuda]
    measure.py start  [WORKLOAD ...] [the same options]
    measure.py memory [WORKLOAD ...] [the same options]

speed   The wrappers take turns on the same batches in one process. Each figure is the median over the steps
        of eager time / wrapper time, after a warm-up on other batches. `first` is the first call, in seconds,
        and `warm_up` the first three. `gflops` is the rate of the matrix work that ortmodule really does, and
        `peak_gflops` the best rate measured for one large product.
start   The warm-up alone.
memory  One process for each wrapper, on batches with four times the rows. Peak resident memory (CUDA: peak
        allocated) of a step after the warm-up, above what the process held before wrapping, less the gradients.
        Buffers kept between steps count, and so does the compiler itself.

Wrappers: eager, compile (torch.compile), ortmodule, and the variants of ortmodule in `SETTINGS`.
Fallback to eager is switched off, so a model that a wrapper cannot run shows as an error, and the exit
status is 1. The workloads of `field.py` run when they are named.
"""

import argparse
import contextlib
import copy
import ctypes
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

os.environ.setdefault("ORTMODULE_FALLBACK_POLICY", "FALLBACK_DISABLE")

import torch
from jobs import job, own_loss
from workloads import WORKLOADS

WARM_UP = 3
MEMORY_ROWS = 4
M_MMAP_THRESHOLD = -3  # of malloc.h
SETTINGS = {
    "ortmodule": {},
    "ortmodule-loss": {"outputs": ["loss"]},
    "ortmodule-least": {"memory_opt_level": 1, "outputs": ["loss"]},
    "ortmodule-zeros": {"zero_padding": True},
    "ortmodule-function": {},  # the caller's loss is captured too
    "no-products": {},  # see `aten_products`
    "no-fusion": {"generate_kernels": False},
    "no-attention": {"use_efficient_attention": False, "use_flash_attention": False},
    "no-packing": {"enable_embedding_sparse_optimizer": False},
}


@dataclass
class Options:
    steps: int = 6
    rows: int = 1
    depth: int | None = None
    bf16: bool = False
    dense: bool = False
    device: str = "cpu"


def wrap(name, model, loss=own_loss):
    if name == "eager":
        return model
    if name == "compile":
        return torch.compile(model)
    from ortmodule import ORTModule

    needed = () if loss is own_loss else ("outputs",)  # by a loss that the caller computes
    return ORTModule(model, **{key: x for key, x in SETTINGS[name].items() if key not in needed})


@contextlib.contextmanager
def aten_products():
    """No setting does this, since our product runs only where it has beaten ATen's."""
    from ortmodule_kernels import matmul

    with mock.patch.object(matmul.product, "select", lambda *arguments: matmul.product.reference):
        yield


class Rival:
    """A model under one wrapper."""

    def __init__(self, name, model, loss, options):
        self.name, self.net, self.loss, self.options = name, wrap(name, model, loss), loss, options
        if name == "ortmodule-function":
            from ortmodule import ORTFunction

            self.loss = ORTFunction(loss)

    def step(self, inputs):
        """The seconds of forward and backward."""
        wait = torch.cuda.synchronize if self.options.device == "cuda" else lambda: None
        self.net.zero_grad()
        with aten_products() if self.name == "no-products" else contextlib.nullcontext():
            wait()
            begin = time.perf_counter()
            with torch.autocast(self.options.device, torch.bfloat16, enabled=self.options.bf16):
                loss = self.loss(self.net, inputs)
            loss.backward()
            wait()
            elapsed = time.perf_counter() - begin
        if not loss.isfinite():
            raise ArithmeticError(f"the loss is {loss.item()}")
        return elapsed

    def warm_up(self, batch):
        batches = [batch(step) for step in range(WARM_UP)]
        if self.name == "compile":
            mark_changing_axes(batches)
        return [self.step(inputs) for inputs in batches[: 1 if self.name == "eager" else None]]


def mark_changing_axes(batches):
    """torch.compile then starts with the graph that it would otherwise compile second."""
    for key, first in batches[0].items():
        for axis, size in enumerate(first.shape):
            if any(inputs[key].shape[axis] != size for inputs in batches):
                torch._dynamo.maybe_mark_dynamic(first, axis)


def without_padding(inputs):
    """The same shapes, with every token real and labelled."""
    if not {"attention_mask", "labels"} <= inputs.keys():
        return inputs
    return inputs | {"attention_mask": torch.ones_like(inputs["attention_mask"]), "labels": inputs["labels"].abs()}


def build(workload, options):
    torch.manual_seed(0)
    model, batch, loss = job(workload, options.depth)

    def placed(step):
        inputs = without_padding(batch(step)) if options.dense else batch(step)
        return {key: torch.cat([value] * options.rows).to(options.device) for key, value in inputs.items()}

    return model.to(options.device), placed, loss


def warmed_up(names, model, batch, loss, options):
    rivals, row = {}, {}
    for name in names:
        try:
            rival = Rival(name, copy.deepcopy(model), loss, options)
            seconds = rival.warm_up(batch)
        except Exception as error:
            row[name] = {"error": f"{type(error).__name__}: {error}"[:200]}
        else:
            rivals[name] = rival
            row[name] = {"first": round(seconds[0], 2), "warm_up": round(sum(seconds), 2)}
    return rivals, row


def start(workload, names, options):
    return warmed_up(names, *build(workload, options), options)[1]


def speed(workload, names, options):
    """Each `speedup` is over the first of the `names`."""
    model, batch, loss = build(workload, options)
    rivals, row = warmed_up(names, model, batch, loss, options)
    if names[0] not in rivals:
        return row
    times = {name: [] for name in rivals}
    deadline = time.perf_counter() + 2
    orders = itertools.cycle(itertools.permutations(rivals))  # each finds the CPU's caches as the last one left them
    step = WARM_UP
    while step < WARM_UP + options.steps or time.perf_counter() < deadline:
        inputs = batch(step)
        for name in next(orders):
            times[name].append(rivals[name].step(inputs))
        step += 1
    for name, own in times.items():
        row[name]["ms"] = round(1e3 * statistics.median(own), 2)
        row[name]["speedup"] = round(statistics.median(a / b for a, b in zip(times[names[0]], own)), 2)
    if names[0] == "eager" and (own := times.get("ortmodule")):
        typical = own.index(statistics.median_low(own))  # batches differ in size, so one is counted
        work = operations(rivals["ortmodule"], batch(WARM_UP + typical))
        row["ortmodule"] |= {"gflops": round(work / own[typical] / 1e9, 1), "peak_gflops": peak_gflops(options)}
    return row


def operations(rival, inputs):
    from ortmodule import explain

    return sum(entry.flops for entry in explain(rival.net).profile(functools.partial(rival.step, inputs)).entries)


def peak_gflops(options):
    """Of the faster of torch's and our own product of two large matrices."""
    from ortmodule_kernels.matmul import matmul

    a, b = torch.randn(2, 2048, 2048, device=options.device, dtype=torch.bfloat16 if options.bf16 else torch.float32)
    seconds = []
    for multiply in [torch.matmul] * 2 + [matmul] * 4:
        begin = time.perf_counter()
        multiply(a, b)[0, 0].item()
        seconds.append(time.perf_counter() - begin)
    return round(2 * 2048**3 / min(seconds) / 1e9, 1)


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def peak(workload, names, options):
    """Of one wrapper, in a process that has run no other."""
    (name,), libc, cuda = names, ctypes.CDLL(None), options.device == "cuda"
    libc.mallopt(M_MMAP_THRESHOLD, 65536)  # so that glibc returns freed tensors, and resident memory is live memory
    model, batch, loss = build(workload, options)
    gradients = sum(p.numel() * p.element_size() for p in model.parameters() if p.requires_grad)
    libc.malloc_trim(0)
    before = torch.cuda.memory_allocated() if cuda else resident("RssAnon")
    rival = Rival(name, model, loss, options)
    for step in range(0 if name == "eager" else 2):
        rival.step(batch(step))
    rival.net.zero_grad()
    libc.malloc_trim(0)
    torch.cuda.reset_peak_memory_stats() if cuda else Path("/proc/self/clear_refs").write_text("5")
    rival.step(batch(2))
    most = torch.cuda.max_memory_allocated() if cuda else resident("VmHWM") - resident("RssFile")
    return {name: {"mb": round((most - before - gradients) / 2**20)}}


def memory(workload, names, options):
    row = {}
    for name in names:
        command = [sys.executable, __file__, "peak", workload, "--with", name, "--device", options.device]
        command += ["--depth", str(options.depth)] if options.depth else []
        command += ["--rows", str(options.rows)] + ["--bf16"] * options.bf16 + ["--dense"] * options.dense
        done = subprocess.run(command, capture_output=True, text=True)
        failed = {"error": done.stderr.strip()[-200:]}
        row[name] = failed if done.returncode else json.loads(done.stdout.splitlines()[-1])[name]
    return row


def main():
    kinds = {"speed": speed, "start": start, "memory": memory, "peak": peak}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=kinds)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--with", dest="wrappers", type=lambda text: text.split(","), default=["eager", "ortmodule"])
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rows", type=int, help="multiply the rows of every batch (speed: 1, memory: 4)")
    parser.add_argument("--depth", type=int, help="the number of blocks of a Transformer")
    parser.add_argument("--bf16", action="store_true", help="run under bfloat16 autocast")
    parser.add_argument("--dense", action="store_true", help="batches with no padding and no ignored label")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    rows = args.rows or (1 if args.what in ("speed", "start") else MEMORY_ROWS)
    options = Options(args.steps, rows, args.depth, args.bf16, args.dense, args.device)
    names, failed = list(dict.fromkeys(["eager"] * (args.what == "speed") + args.wrappers)), []
    for workload in args.workloads:
        torch.compiler.reset()
        row = kinds[args.what](workload, names, options)
        print(json.dumps({"workload": workload, **row}), flush=True)
        failed += [f"{workload} failed under {name}: {row[name]['error']}" for name in row if "error" in row[name]]
    if failed:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    main()
