"""Helpers for tests that run each candidate of a `Choice`, on each width of vector."""

import contextlib
import platform

import pytest

from ortmodule_kernels import toolchain

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="narrows the x86 instruction set")

AVX2, PORTABLE = "x86-64-v3", "x86-64-v2"  # the second has the four portable lanes that ARM runs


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
