#!/usr/bin/env python3
"""Measures ortmodule against eager and torch.compile, and writes docs/performance.md, the README's headline and chart.

The parts run in the order below, or in that of --parts. Each result is saved as it comes, and the next call goes on
from there; delete the --folder to start afresh. Whatever is missing reads "not measured". It needs Linux.
"""

import argparse
import contextlib
import functools
import importlib
import itertools
import json
import math
import multiprocessing.connection
import os
import platform
import re
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import measure
import pages
import torch
from runs import RUNS, whole_run

# Each measurement is a fork of this process, which therefore imports the slow libraries and computes nothing.
SLOW_IMPORTS = ("transformers.models.bert.modeling_bert", "peft", "timm", "diffusers.models.unets.unet_2d")
# The kinds take turns, so that a part that is cut short has some of each.
WORKLOADS = (*filter(None, itertools.chain(*itertools.zip_longest(*pages.KINDS.values()))), *pages.APART)


class Part(NamedTuple):
    about: str
    measure: Callable[..., dict]
    processes: Sequence[Sequence[str]]  # the rivals in each
    workloads: Sequence[str] = WORKLOADS


OURS = [("eager", "ortmodule")]
PARTS = {
    "speed": Part("eager and ortmodule, from an empty cache", measure.speed, OURS),
    "runs": Part("whole fine-tunes by the clock", whole_run, [["eager"], ["first"], ["second"]], tuple(RUNS)),
    "gain": Part("each source of the gain turned off", measure.speed, [("ortmodule", *pages.SOURCES)], pages.SAMPLE),
    "compile": Part("eager and torch.compile", measure.speed, [("eager", "compile")]),
    "settings": Part("what a caller's own loss can gain", measure.speed, [("eager", *pages.VARIANTS)], pages.OWN_LOSS),
    "restart": Part("the warm-up from the cache that `speed` left", measure.start, [["ortmodule"]]),
    "bfloat16": Part("eager and ortmodule under autocast, if the CPU has the instructions", measure.speed, OURS),
    "memory": Part("the peak of a step", measure.peak, [["eager"], ["ortmodule"]]),
    "recompute": Part("the peak with memory_opt_level=1 and only the loss", measure.peak, [["ortmodule-least"]]),
    "release": Part("eager and the checkout in --release", measure.speed, OURS),
}


def describe_machine():
    cpu = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    name = f"{cpu['model name']} (family {cpu['cpu family']}, model {cpu['model']})" if cpu else platform.machine()
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{len(os.sched_getaffinity(0))} cores of an {name} with {instructions}, torch {torch.__version__}"


def has_bfloat16():
    return bool({"avx512_bf16", "amx_bf16", "bf16"} & set(Path("/proc/cpuinfo").read_text().split()))


def measured(part, workload, names, args):
    """The body of one process."""
    # A first start has an empty cache. torch.compile keeps one for all models, which spares it the common work.
    cache = args.folder / "caches" / ("release" if part == "release" else "ortmodule") / workload
    if part in ("speed", "release") or "first" in names:
        shutil.rmtree(cache, ignore_errors=True)
    elif (part == "restart" or "second" in names) and not cache.exists():
        return {}
    os.environ["ORTMODULE_CACHE_DIR"] = str(cache)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(args.folder / "caches" / "inductor")
    if part == "release":
        sys.path[:0] = map(str, (args.release, args.release / "kernels"))
        del os.environ["ORTMODULE_FALLBACK_POLICY"]  # it may need to for some models
    options = measure.Options(args.steps, depth=args.depth, bf16=part == "bfloat16")
    if part == "runs":
        options.steps, options.bf16 = args.run_steps, has_bfloat16()
    if PARTS[part].measure is measure.peak:
        options.rows = measure.MEMORY_ROWS
    return PARTS[part].measure(workload, names, options)


def in_own_process(function, seconds):
    """What `function` returns. Raises TimeoutError, or ChildProcessError if the process fails."""

    def body():
        os.setpgid(0, 0)
        sender.send(function())

    receiver, sender = multiprocessing.Pipe(duplex=False)
    (process := multiprocessing.get_context("fork").Process(target=body)).start()
    os.setpgid(process.pid, process.pid)
    try:
        if not multiprocessing.connection.wait([receiver, process.sentinel], seconds):
            raise TimeoutError
        if not receiver.poll():
            raise ChildProcessError
        return receiver.recv()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # and its compilers
        process.join()


def missing(results, args):
    for part in args.parts:
        if (part == "release" and not args.release) or (part == "bfloat16" and not has_bfloat16()):
            continue
        for workload in PARTS[part].workloads:
            known = results.setdefault(part, {}).setdefault(workload, {})
            for names in PARTS[part].processes if workload in (args.workloads or [workload]) else ():
                if args.again or not known.keys() >= set(names):
                    yield part, workload, names


def measure_missing(results, args, save):
    end = time.monotonic() + 60 * args.minutes
    for part, workload, names in missing(results, args):
        start, label = time.monotonic(), f"{part} {workload}"
        if start >= end:
            return
        try:
            row = in_own_process(functools.partial(measured, part, workload, names, args), min(args.limit, end - start))
        except TimeoutError:
            if time.monotonic() >= end:
                return print(f"{label}: the time is up", flush=True)
            row = {name: {"error": "stopped", "limit": args.limit} for name in names}
        except ChildProcessError:
            row = {name: {"error": "the process failed"} for name in names}
        results[part][workload] |= row
        save()
        print(f"{label}, {time.monotonic() - start:.0f} s: {json.dumps(row)}", flush=True)


def parse_arguments(arguments):
    parts = "parts:\n" + "\n".join(f"  {name:<11}{part.about}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=parts, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help="by default, all")
    parser.add_argument("--parts", type=lambda text: text.split(","), default=list(PARTS), help="joined by commas")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], help="only the parts in this one")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after this long; 0 only writes")
    parser.add_argument("--limit", type=float, default=600, help="seconds after which one measurement is given up")
    parser.add_argument("--again", action="store_true", help="also measure what has a result already")
    parser.add_argument("--release", type=Path, help="a checkout of another release")
    parser.add_argument("--steps", type=int, default=5, help="that are timed, at least")
    parser.add_argument("--run-steps", type=int, help="of each whole run")
    parser.add_argument("--depth", type=int, help="the number of blocks of a Transformer; needs --print")
    parser.add_argument("--folder", type=Path, default=pages.ROOT / "build" / "benchmark", help="results and caches")
    parser.add_argument("--print", action="store_true", help="print the tables, and leave the pages as they are")
    parser.add_argument("--chart", type=Path, help="by default docs/speed.png")
    args = parser.parse_args(arguments)
    for kind, given, known in ("workload", args.workloads, [*WORKLOADS, *RUNS]), ("part", args.parts, PARTS):
        if unknown := set(given) - set(known):
            parser.error(f"no {kind} {min(unknown)!r}; there are {', '.join(known)}")
    if args.release and not (args.release / "ortmodule" / "__init__.py").exists():
        parser.error(f"{args.release} is no checkout of ortmodule")
    if args.depth and not args.print:
        parser.error("the pages describe the models at their own depth: add --print")
    if args.precision:
        args.parts = [part for part in args.parts if (part == "bfloat16") == (args.precision == "bfloat16")]
    args.folder = args.folder.resolve()
    return args


def main(arguments=None):
    args = parse_arguments(arguments)
    file, conditions = args.folder / "results.json", {"machine": describe_machine(), "depth": args.depth}
    results = json.loads(file.read_text()) if file.exists() else dict(conditions)
    if not results.items() >= conditions.items():
        sys.exit(f"{file} is from another machine or depth: delete it, or name another --folder")

    def save():
        args.folder.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".new").write_text(json.dumps(results, indent=1))
        file.with_suffix(".new").replace(file)

    for name in SLOW_IMPORTS:
        importlib.import_module(name)
    with contextlib.suppress(KeyboardInterrupt):
        measure_missing(results, args, save)
    if not file.exists():
        sys.exit("nothing has been measured")
    if args.print:
        print("\n\n".join(pages.blocks(results).values()))
    else:
        pages.write(results)
    if args.chart or not args.print:
        pages.chart(results, args.chart or pages.ROOT / "docs" / "speed.png")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # which ends the measurement's process too
    main()
