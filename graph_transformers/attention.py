"""What the attention rules need to know about a graph, beyond their patterns."""

from __future__ import annotations

import onnx_ir as ir

from graph_transformers.passes import values_read
from graph_transformers.predicates import predicate
from graph_transformers.sizes import Dim, Undecided, product, same, shape_of

Shape = tuple[Dim, ...]

_STEPS_ON_SCORES = {"Add", "Sub", "Mul", "Div", "Cast", "Where", "Tanh", "Reshape", "Assign", "Copy"}
_LONGEST_WAY = 24


@predicate
def comes_from_product(scores: ir.Value) -> bool:
    """Whether a few elementwise steps lead back to a MatMul. This tells the scores from the bias in their sum."""
    matrix, layer = shape_of(scores)[-2:], [scores]
    for _ in range(_LONGEST_WAY):
        nodes = dict.fromkeys(
            node for v in layer if (node := v.producer()) and v.shape is not None and same(v.shape.dims[-2:], matrix)
        )
        if any(node.op_type == "MatMul" for node in nodes):
            return True
        layer = [value for node in nodes if node.op_type in _STEPS_ON_SCORES for value in values_read(node)]
    return False


@predicate
def is_fixed(value: ir.Value) -> bool:
    """Whether no gradient can be wanted for `value`: it is computed from constants and from integers alone."""
    pending, seen = [value], {value}
    while pending:
        current = pending.pop()
        if current.dtype is not None and (current.dtype.is_integer() or current.dtype == ir.DataType.BOOL):
            continue
        if current.is_graph_input():
            return False
        if node := current.producer():
            pending += (operand for operand in values_read(node) if operand not in seen)
            seen.update(values_read(node))
    return True


@predicate
def batch_and_heads(batch: Shape) -> Shape:
    """Any number of leading axes as two."""
    return product(batch[:-1]), product(batch[-1:])


@predicate
def regroup(x: ir.Value, batch: Shape, target: Shape) -> tuple[Shape, Shape]:
    """`x` broadcasts over the axes `batch`, which are to become the two axes `target`.

    Gives a shape to expand `x` to, no further than needed, and the 4-D shape to give it then.
    """
    dims = (1,) * (len(batch) + 2 - len(shape_of(x))) + shape_of(x)
    own, matrix = dims[:-2], dims[-2:]
    if len(own) != len(batch) or not same(product(batch), product(target)):
        raise Undecided(f"the axes {list(batch)} cannot become {list(target)}")
    cut = next((i for i in range(len(batch) + 1) if same((product(batch[:i]), product(batch[i:])), target)), None)
    groups = [(slice(None), target)] if cut is None else [(slice(cut), target[:1]), (slice(cut, None), target[1:])]
    wide: Shape = ()
    flat: Shape = ()
    for axes, merged in groups:
        varies = any(dim != 1 for dim in own[axes])
        wide += batch[axes] if varies else own[axes]
        flat += merged if varies else (1,) * len(merged)
    return shape_of(x) if same(wide, own) else (*wide, *matrix), (*flat, *matrix)
