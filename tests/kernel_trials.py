"""Helpers for tests that run each candidate of a `Choice`, on each width of vector."""

import contextlib
import itertools
import platform
import sys

import pytest
import torch

from ortmodule_kernels import toolchain

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="narrows the x86 instruction set")

AVX2, PORTABLE = "haswell", "nehalem"  # the second has the four portable lanes that ARM runs


@contextlib.contextmanager
def switched(owner, name, value):
    before = getattr(owner, name)
    with torch.backends.__allow_nonbracketed_mutation():  # importing torch's samples of operators forbids it
        setattr(owner, name, value)
        try:
            yield
        finally:
            setattr(owner, name, before)


@contextlib.contextmanager
def _medium_precision():
    cpu, cuda = torch.backends.mkldnn.matmul, torch.backends.cuda.matmul
    with switched(cpu, "fp32_precision", "none"), switched(cuda, "fp32_precision", "none"):
        torch.set_float32_matmul_precision("medium")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision("highest")


SWITCHES = {
    "medium precision": _medium_precision,
    "products in bfloat16": lambda: switched(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "convolutions in bfloat16": lambda: switched(torch.backends.mkldnn.conv, "fp32_precision", "bf16"),
    "oneDNN off": lambda: switched(torch.backends.mkldnn, "enabled", False),
    "autocast": lambda: torch.autocast("cpu"),
}


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def interrupt_everywhere(action):
    """Run `action` again and again, with Ctrl-C at each call and return in turn. Yields after each."""

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(events) == moment:
            raise KeyboardInterrupt

    for moment in itertools.count():
        events = itertools.count()
        try:
            sys.setprofile(interrupt)
            action()
            return
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        yield moment


def candidate(operator, name):
    return next(c for c in (*operator.candidates, operator.reference) if c.name == name)


def run_candidate(operator, name, *arguments):
    chosen = candidate(operator, name)
    assert chosen.accepts(*arguments) is None
    return chosen.run(*arguments)


@contextlib.contextmanager
def built_for(target, *loaders):
    """Compile for a narrower processor. `loaders` are the cached functions that hold compiled kernels."""
    flags, load = [flag.replace("native", target) for flag in toolchain.flags()], toolchain.load
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toolchain, "flags", lambda: flags)
        patch.setattr(toolchain, "load", lambda source: load(f"{source}static_assert(LANES < 16);  // {target}"))
        try:
            for loader in loaders:
                loader.cache_clear()
            yield
        finally:
            for loader in loaders:
                loader.cache_clear()
