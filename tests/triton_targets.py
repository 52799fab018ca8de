"""Compiles and runs Triton kernels on a machine with no GPU.

    for target in TARGETS:
        with compiling_for(target) as compiled:
            launcher(*cpu_tensors)  # every `kernel[grid](...)` inside is compiled, not run
        assert compiled and all(uses_tensor_cores(kernel) for kernel in compiled)

A kernel that needs more shared memory than the target has raises `OutOfResources`, as it would on the device.
`with interpreting():` runs the same kernels on CPU tensors. Import them before entering it, with TRITON_INTERPRET
unset, so that one process can do both.
"""

import dataclasses
import functools
import os
import re
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import interpreter
from triton.runtime.errors import OutOfResources
from triton.runtime.interpreter import InterpretedFunction, _patch_lang
from triton.runtime.jit import JITFunction, create_function_from_signature


class Target(NamedTuple):
    name: str
    gpu: GPUTarget
    shared_memory: int  # bytes that one block may use


TARGETS = [
    Target("sm_80", GPUTarget("cuda", 80, 32), 163 * 1024),
    Target("sm_90", GPUTarget("cuda", 90, 32), 227 * 1024),
    Target("gfx942", GPUTarget("hip", "gfx942", 64), 64 * 1024),
]


def compile_for(target, kernel, *args, **kwargs):
    """Compiles what `kernel[grid](*args, **kwargs)` would, specialised on the arguments in the same way."""
    backend = make_backend(target.gpu)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, options = bind(*args, **kwargs)
    options, signature, constants, attributes = kernel._pack_args(backend, kwargs, bound, specialization, options)
    source = ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(source, target=target.gpu, options=options.__dict__)
    if compiled.metadata.shared > target.shared_memory:
        raise OutOfResources(compiled.metadata.shared, target.shared_memory, f"shared memory on {target.name}")
    return compiled


@contextmanager
def compiling_for(target):
    """Turns every launch into a compilation for `target`, and yields the list of compiled kernels."""
    compiled = []

    def run(kernel, *args, grid, warmup, **kwargs):
        compiled.append(compile_for(target, kernel, *args, **kwargs))

    with mock.patch.object(JITFunction, "run", run):
        yield compiled


def uses_tensor_cores(compiled):
    assembly = compiled.asm.get("ptx") or compiled.asm["amdgcn"]
    return re.search(r"mma\.sync|wgmma\.mma_async|v_mfma", assembly) is not None


@functools.cache
def _interpreted(function):
    return InterpretedFunction(function).rewrite()


@contextmanager
def interpreting():
    """Runs every launch in Triton's interpreter, as if TRITON_INTERPRET=1 had been set before importing triton."""

    def run(kernel, *args, **kwargs):
        # Triton's own library functions see the language as `core`, which a launch alone does not patch.
        scope = _patch_lang(tl.standard.zeros.fn)
        try:
            return InterpretedFunction(kernel.fn).run(*args, **kwargs)
        finally:
            scope.restore()

    def call(function, *args, **kwargs):
        return _interpreted(function.fn)(*args, **kwargs)

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses, at a loop with run-time bounds.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def convert(data, source, target, rounding, original=interpreter._convert_float):
        if (source, target) != (tl.float32, tl.bfloat16):
            return original(data, source, target, rounding)
        return torch.tensor(data).bfloat16().view(torch.uint16).numpy()  # as a GPU does; the interpreter truncates

    builder = interpreter.interpreter_builder  # it computes checks for overflow, slowly, and then ignores them
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),
        mock.patch.multiple(JITFunction, run=run, __call__=call),
        mock.patch.multiple(interpreter, _patch_lang_tensor=patch_tensor, _convert_float=convert),
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
    ):
        yield
