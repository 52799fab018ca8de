"""Kernels of the user's own, which compete with the built-in one of an operator."""

import hashlib
import marshal
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from torch import Tensor

from ortmodule.graph.values import attributes_of, operator_of
from ortmodule.operators.table import OPERATORS, Call, Function, bind
from ortmodule_kernels.choice import Candidate, Choice, bucket

CANDIDATES: dict[str, dict[str, Candidate]] = {}


def register_kernel(
    operator: str, name: str, accepts: Callable[..., str | None] | None = None
) -> Callable[[Function], Function]:
    """A decorator that offers a kernel for an operator of `explain(model).graphs`, in graphs compiled from now on.

    It takes the node's inputs, with sizes and axes as Python numbers, and its attributes as keywords; `accepts` takes
    the same and gives None or a reason to refuse. On first use for a size it is checked against the built-in kernel
    and timed, and runs only if it wins. The operator is no longer fused, which can cost more than the kernel gains.
    """
    if operator not in OPERATORS or OPERATORS[operator].bind is None:
        raise ValueError(f"no operator is named {operator!r}; the graphs of ortmodule.explain(model) show their names")
    if name == "aten":
        raise ValueError("'aten' is the name of the built-in kernel")

    def register(function: Function) -> Function:
        candidate = Candidate(name, function, accepts) if accepts else Candidate(name, function)
        CANDIDATES.setdefault(operator, {})[name] = candidate
        return function

    return register


def bind_contest(node: ir.Node) -> Call:
    operator, usual = operator_of(node), bind(node, fast=True)
    attributes, candidates = attributes_of(node), list(CANDIDATES[operator].values())
    # A verdict on disk holds only for the code that was tried.
    code = b"".join(marshal.dumps(getattr(candidate.run, "__code__", None)) for candidate in candidates)
    fixed = hashlib.sha256(code).hexdigest(), repr(attributes)

    def size_class(*inputs: Any, **_: Any) -> Any:
        return fixed, *((x.device, x.dtype, x.dim(), bucket(x.numel())) for x in inputs if isinstance(x, Tensor))

    choice = Choice(operator, lambda *inputs, **_: usual.function(*inputs, **usual.keywords), size_class)
    choice.candidates += candidates
    return Call(choice, usual.wants, attributes, is_view=True)
