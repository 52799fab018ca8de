"""Lets an interpreter of the package's own hand straight-line work to Dynamo without being traced itself."""

import contextlib
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, is_concrete_int

from ortmodule.private import internals
from ortmodule.private.fakes import unset_fake_temporarily
from ortmodule.private.names import UnsupportedTorch, private

graph_break = private("torch._dynamo.graph_break")
skip_code = private("torch._dynamo.eval_frame.skip_code")

__all__ = ["driver", "graph_break", "guard_scalar", "is_concrete_int", "one_graph", "real_tensors"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_numbers = itertools.count()


def driver(function: _Function) -> _Function:
    """`function` runs as plain Python, and may call `one_graph` functions or other drivers, which are then captured."""
    with contextlib.suppress(UnsupportedTorch):  # then nothing is captured
        skip_code(function.__code__)
    vars(function)["is_driver"] = True
    return function


def one_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, as a frame that is captured whole. Dynamo runs it on fake tensors and does not read its Python."""
    whole: Any = torch.compiler.allow_in_graph(function)

    def entry(*arguments: Any) -> Any:
        return whole(*arguments)

    # Compilations belong to a code object, and the package's own files are never traced.
    code = entry.__code__.replace(co_name=f"graph_{next(_numbers)}", co_filename="<onnx>")
    return types.FunctionType(code, {"__builtins__": __builtins__, "__name__": "onnx_graph"}, closure=entry.__closure__)


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Inside a capture, compute for real and unrecorded."""
    with unset_fake_temporarily(), internals.without_modes(), internals.without_autocast():
        yield
