"""Torch's symbolic numbers as dimensions and values of the graph."""

import re
from typing import Any

import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ortmodule.graph.builder import Builder
from ortmodule.graph.sizes import USUAL_SIZE, is_computable
from ortmodule.graph.values import DOUBLE, INT64, ONNX_DTYPES, TORCH_DTYPES, Dim, Type
from ortmodule.private.work import hint

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Symbols:
    """Gives torch's symbols (`s17`) the graph's names (`x_dim0`)."""

    def __init__(self, is_guarded: bool) -> None:
        self._is_guarded = is_guarded  # whether a call that breaks a guard gets a graph of its own
        self._names: dict[str, str] = {}
        self._dims: dict[Any, Dim] = {}
        self._sizes: dict[str, torch.SymInt] = {}

    def define(self, number: Any, name: str) -> bool:
        """Name `number`, if it is a lone symbol that has no name yet."""
        if not isinstance(number, SYMBOLIC) or not number.node.expr.is_Symbol or str(number) in self._names:
            return False
        name = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
        while name in self._names.values():
            name += "_"
        self._names[str(number)] = name
        return True

    def dim(self, size: Any) -> Dim:
        """A size that ONNX cannot compute gets a name of its own, and is read from a tensor that has it."""
        if isinstance(size, int):
            return size
        expression = size.node.expr
        if expression not in self._dims:
            # Torch fixes a symbol that is 0 or 1, but not an expression, and shapes must show what broadcasts.
            is_fixed = expression.is_number or (self._is_guarded and size.node.hint in (0, 1))
            known = int(guard_scalar(size)) if is_fixed else None
            text = self._text(expression) or f"size{len(self._dims)}"
            self._sizes[text] = size
            self._dims[expression] = ir.SymbolicDim(text) if known is None else known
        return self._dims[expression]

    def large_sizes(self) -> dict[str, int]:
        hints = {text: hint(size) for text, size in self._sizes.items()}
        return {text: size for text, size in hints.items() if size > USUAL_SIZE and not text.isdigit()}

    def number(self, g: Builder, number: Any) -> Any:
        """A value that computes `number`; or, where there is none, its present value and a guard on that."""
        expression = number.node.expr
        text = None if expression.is_number or isinstance(number, torch.SymBool) else self._text(expression)
        if text is None:
            return guard_scalar(number)
        return g.cast(g.size(ir.SymbolicDim(text)), DOUBLE if isinstance(number, torch.SymFloat) else INT64)

    def type_of(self, tensor: torch.Tensor) -> Type:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.dtype not in ONNX_DTYPES:
            raise NotImplementedError(f"ONNX has no {tensor.layout} tensor of {tensor.dtype}")
        return Type(ONNX_DTYPES[tensor.dtype], tuple(map(self.dim, tensor.shape)), str(tensor.device))

    def fake_of(self, of: Type) -> torch.Tensor:
        shape = [dim if isinstance(dim, int) else self._sizes[str(dim)] for dim in of.shape]
        return torch.empty(shape, dtype=TORCH_DTYPES[of.dtype], device=of.device)

    def names(self) -> list[str]:
        return list(self._names.values())

    def in_words(self, expression: Any) -> str:
        return re.sub(r"\b[a-z]+\d+\b", lambda found: self._names.get(found[0], found[0]), str(expression))

    def _text(self, expression: Any) -> str | None:
        if any(str(symbol) not in self._names for symbol in expression.free_symbols):
            return None
        text = self.in_words(expression)
        if re.fullmatch(r"\w+(\*\w+)+", text):  # as `product_of` writes it
            text = "*".join(sorted(text.split("*")))
        return text if is_computable(text) else None


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes from the slowest to the fastest. Broadcast axes and those of size one keep their places."""
    strides = [hint(stride) for stride in tensor.stride()]
    movable = [axis for axis, size in enumerate(tensor.shape) if hint(size) > 1 and strides[axis]]
    ranked = iter(sorted(movable, key=lambda axis: -strides[axis]))
    return [next(ranked) if axis in movable else axis for axis in range(tensor.dim())]


def is_dense(tensor: torch.Tensor) -> bool:
    expected = 1
    for axis in reversed(memory_order(tensor)):
        if hint(tensor.shape[axis]) > 1 and hint(tensor.stride(axis)) != expected:
            return False
        expected *= hint(tensor.shape[axis])
    return True


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two elements may have one address, as after `expand` or `unfold`."""
    extent = 1
    for stride, size in sorted(zip(map(hint, tensor.stride()), map(hint, tensor.shape))):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False
