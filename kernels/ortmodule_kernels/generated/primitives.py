"""The operations of a group, each as torch, C++ and Triton spell it."""

from collections.abc import Callable
from typing import NamedTuple

import torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Primitive(NamedTuple):
    torch: Callable[..., torch.Tensor]
    cpp: str
    triton: str
    cost: int = 1  # in additions, roughly
    selects: bool = False  # the result is one of the operands, up to sign, so it needs no rounding
    gives_bool: bool = False


def _comparison(function: Callable[..., torch.Tensor], symbol: str) -> Primitive:
    return Primitive(function, f"as_mask({{0}} {symbol} {{1}})", f"{{0}} {symbol} {{1}}", gives_bool=True)


PRIMITIVES = {
    "add": Primitive(torch.add, "{0} + {1}", "{0} + {1}"),
    "sub": Primitive(torch.sub, "{0} - {1}", "{0} - {1}"),
    "mul": Primitive(torch.mul, "multiply({0}, {1})", "{0} * {1}"),
    "div": Primitive(torch.div, "{0} / {1}", "tl.div_rn({0}, {1})", cost=6),
    "neg": Primitive(torch.neg, "-{0}", "{0} * -1", selects=True),
    "abs": Primitive(torch.abs, "simd::abs({0})", "tl.abs({0})", selects=True),
    "sqrt": Primitive(torch.sqrt, "simd::sqrt({0})", "tl.sqrt_rn({0})", cost=8),
    "exp": Primitive(torch.exp, "simd::exp({0})", "tl.exp({0})", cost=14),
    "log": Primitive(torch.log, "simd::log({0})", "tl.log({0})", cost=24),
    "tanh": Primitive(torch.tanh, "simd::tanh({0})", "tanh({0})", cost=24),
    "erf": Primitive(torch.erf, "simd::erf({0})", "tl.erf({0})", cost=28),
    "sigmoid": Primitive(torch.sigmoid, "sigmoid({0})", "tl.sigmoid({0})", cost=20),
    "maximum": Primitive(torch.maximum, "maximum({0}, {1})", "tl.maximum({0}, {1}, tl.PropagateNan.ALL)", selects=True),
    "minimum": Primitive(torch.minimum, "minimum({0}, {1})", "tl.minimum({0}, {1}, tl.PropagateNan.ALL)", selects=True),
    "where": Primitive(torch.where, "where({0}, {1}, {2})", "tl.where({0}, {1}, {2})", selects=True),
    "cast": Primitive(lambda x: x, "as_float({0})", "{0}.to(tl.float32)"),
    "eq": _comparison(torch.eq, "=="),
    "ne": _comparison(torch.ne, "!="),
    "lt": _comparison(torch.lt, "<"),
    "le": _comparison(torch.le, "<="),
    "and": Primitive(torch.logical_and, "{0} & {1}", "{0} & {1}", gives_bool=True),
    "or": Primitive(torch.logical_or, "{0} | {1}", "{0} | {1}", gives_bool=True),
    "not": Primitive(torch.logical_not, "~{0}", "{0} == 0", gives_bool=True),
}

# From a wide value to a narrow one. `pick` also takes a narrow index, and gives the element in that column.
REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "sum": lambda x: x.sum(-1, keepdim=True),
    "mean": lambda x: x.mean(-1, keepdim=True),
    "max": lambda x: x.amax(-1, keepdim=True) if x.shape[-1] else x.sum(-1, keepdim=True) - torch.inf,
    "pick": lambda x, index: x.gather(-1, index.expand(*x.shape[:-1], 1)),
}
