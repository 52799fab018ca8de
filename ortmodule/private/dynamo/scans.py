"""An associative scan that composes maps `a * y + b` becomes one operator, whatever the length.

Its function is traced on stand-ins for the two sides, which also guards it, and the nodes that it makes are read.
"""

import operator
from collections.abc import Mapping
from typing import Any

import torch

from ortmodule.private.affine_scan import affine_scan
from ortmodule.private.names import private

variables = private("torch._dynamo.variables")

_SPELLINGS = {"*": (operator.mul, torch.mul, "mul"), "+": (operator.add, torch.add, "add")}


def as_affine_scan(tx: Any, given: Mapping[str, Any]) -> Any:
    """None for any other scan."""
    xs, options = given["xs"].realize(), [given["dim"], given.get("reverse", variables.ConstantVariable.create(False))]
    parts = [x.realize() for x in xs.items] if type(xs) in (variables.TupleVariable, variables.ListVariable) else []
    if [type(x) for x in parts] != [variables.TensorVariable] * 2 or not all(x.is_python_constant() for x in options):
        return None
    sides = [[x.call_method(tx, "clone", [], {}) for x in parts] for _ in "lr"]
    results = given["combine_fn"].call_function(tx, [type(xs)(side) for side in sides], {})
    found = [_formula(y.as_proxy().node) for y in results.unpack_var_sequence(tx)]
    for order in (1, -1):
        (a, b), (later_a, later_b) = ([x.as_proxy().node for x in side[::order]] for side in sides)
        expected = [_term("*", a, later_a), _term("+", _term("*", later_a, b), later_b)]
        if found[::order] == expected and _fit(a.meta["example_value"], b.meta["example_value"], options[0]):
            axis, reverse = (x.as_python_constant() for x in options)
            operands = *(x.as_proxy() for x in parts[::order]), axis % b.meta["example_value"].dim(), reverse
            scanned = variables.builder.wrap_fx_proxy(
                tx, tx.output.create_proxy("call_function", affine_scan, operands, {})
            )
            return type(xs)(scanned.unpack_var_sequence(tx)[::order])
    return None


def _fit(a: torch.Tensor, b: torch.Tensor, dim: Any) -> bool:
    axis = dim.as_python_constant()
    if not (a.is_floating_point() and (a.dtype, a.device, a.dim()) == (b.dtype, b.device, b.dim())):
        return False
    is_axis = type(axis) is int and -a.dim() <= axis < a.dim() and a.shape[axis] == b.shape[axis]
    return is_axis and all(own == whole or own == 1 for own, whole in zip(a.shape, b.shape))


def _term(sign: str, *operands: Any) -> Any:
    return sign, frozenset(operands)


def _formula(node: Any) -> Any:
    """Sums and products of two as terms, in which the order does not count. Any other node stands for itself."""
    if not isinstance(node, torch.fx.Node) or node.kwargs or not all(isinstance(x, torch.fx.Node) for x in node.args):
        return node
    if node.target in (torch.addcmul, "addcmul") and len(node.args) == 3:
        addend, *factors = map(_formula, node.args)
        return _term("+", addend, _term("*", *factors))
    sign = next((sign for sign, spellings in _SPELLINGS.items() if node.target in spellings), None)
    return _term(sign, *map(_formula, node.args)) if sign and len(node.args) == 2 else node
