"""Small tensors as Python numbers. Shape arithmetic is done on these, so that sizes stay symbolic during capture."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ortmodule.private.opaque import guard_scalar, is_concrete_int


@dataclass(frozen=True)
class Numbers:
    items: tuple[Any, ...]  # in row-major order; an integer may be symbolic
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> "Numbers":
        return cls(tuple(x.flatten().tolist()), tuple(x.shape), x.dtype)

    @classmethod
    def of_sizes(cls, sizes: list[Any] | int) -> "Numbers":
        items = [
            int(size) if is_concrete_int(size) else size for size in (sizes if isinstance(sizes, list) else [sizes])
        ]
        return cls(tuple(items), (len(items),) if isinstance(sizes, list) else (), torch.int64)

    @property
    def is_symbolic(self) -> bool:
        return any(isinstance(item, torch.SymInt) for item in self.items)

    def fixed(self) -> "Numbers":
        """The present values. The capture then holds only for them."""
        return Numbers(tuple(map(guard_scalar, self.items)), self.shape, self.dtype)

    def tensor(self, device: torch.device | str) -> Tensor:
        if not self.shape:
            return torch.full((), self.items[0], dtype=self.dtype, device=device)
        if self.is_symbolic:
            parts = [torch.full((1,), item, dtype=self.dtype, device=device) for item in self.items]
            return torch.cat(parts).reshape(self.shape)
        return torch.tensor(self.items, dtype=self.dtype, device=device).reshape(self.shape)

    def places(self, start: int = 0) -> Tensor:
        """A tensor that numbers the elements. An operator that moves it shows where it would move them."""
        return torch.arange(start, start + len(self.items), device="cpu").reshape(self.shape)


def _divide(a: Any, b: Any) -> Any:
    return a // b if bool(a >= 0) == bool(b > 0) else -(-a // b)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Neg": operator.neg,
    "Abs": lambda x: x if x >= 0 else -x,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "Where": lambda condition, a, b: a if condition else b,
}
_COMPARISONS = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


def compute_on_sizes(name: str, operands: Sequence[Any], attributes: dict[str, Any]) -> Numbers | None:
    """The result of an operator on symbolic integers, if it is one that can keep them symbolic."""
    first, last = operands[0], operands[-1]
    if name in ("Cast", "CastLike"):
        dtype = last.dtype if name == "CastLike" else {6: torch.int32, 7: torch.int64}.get(attributes["to"])
        return Numbers(first.items, first.shape, dtype) if dtype in (torch.int32, torch.int64) else None
    if name == "ReduceProd" and len(first.shape) == 1 and not attributes.get("noop_with_empty_axes"):
        return Numbers((math.prod(first.items),), (1,) * attributes.get("keepdims", 1), first.dtype)
    if name == "Expand" and not last.is_symbolic:
        places = torch.broadcast_to(first.places(), torch.broadcast_shapes(first.shape, last.items))
        return Numbers(
            tuple(first.items[place] for place in places.flatten().tolist()), tuple(places.shape), first.dtype
        )
    function = operator.mod if name == "Mod" and not attributes.get("fmod") else (_ARITHMETIC | _COMPARISONS).get(name)
    if function is None or (name in ("Max", "Min") and len(operands) != 2):
        return None
    spread = torch.broadcast_tensors(*(operand.places() for operand in operands))
    columns = [[operand.items[i] for i in places.flatten().tolist()] for operand, places in zip(operands, spread)]
    items, shape = tuple(map(function, *columns)), tuple(spread[0].shape)
    return (
        Numbers(tuple(map(bool, items)), shape, torch.bool)
        if name in _COMPARISONS
        else Numbers(items, shape, last.dtype)
    )
