"""Finds a final projection with its cross entropy in a forward graph, and makes one node of the two."""

from dataclasses import dataclass, field

import onnx_ir as ir

from graph_transformers.facts import facts
from graph_transformers.inference import constant_of
from graph_transformers.passes import disconnect
from ortmodule.compiler.flow import trained_values
from ortmodule.compiler.forward.losses import Loss, Mask, find_mask, read_loss
from ortmodule.graph.builder import Builder
from ortmodule.graph.sizes import product_of
from ortmodule.graph.values import (
    FLOAT,
    HALVES,
    HOST,
    INT64,
    Type,
    attributes_of,
    device_of,
    dtype_of,
    inputs_of,
    operator_of,
    rank_of,
    shape_of,
    source_of,
    type_of,
)
from ortmodule.operators.matmul import flip
from ortmodule.operators.projected_loss import PROJECTED_LOSS
from ortmodule.operators.shortcuts import new_watch
from ortmodule.settings import Settings
from ortmodule_kernels.cross_entropy import MOST_CLASSES

LEAST_CLASSES = 1024  # fewer logits than this are no larger than the other activations

_RESPELLINGS = ("Transpose", "Reshape", "Slice", "Identity", "Cast", "ortmodule::Copy")


@dataclass
class _Head:
    """The way from a MatMul to a loss. `steps` are the values on it, each with its axis of classes, last one first."""

    loss: Loss
    steps: list[tuple[ir.Value, int]] = field(default_factory=list)
    normalized: int = 0  # how many of `steps` are log-probabilities
    finished: int = 0  # how many of `steps` come after all arithmetic on the logits; 0 if there is none
    bias: ir.Value | None = None


def fuse_heads(graph: ir.Graph, settings: Settings) -> list[str]:
    skips_rows = settings.enable_compute_optimizer and settings.enable_label_sparse_optimizer
    fired: list[str] = []
    trained = trained_values(graph)
    for node in list(graph):
        if (loss := read_loss(node, trained)) and _trace_logits(head := _Head(loss)) and _can_fuse(head, trained):
            if node.outputs[0] not in trained and _is_read(head):
                continue  # the logits are made, and there is no backward to gain in
            may_skip = skips_rows and (device_of(loss.labels) == "cpu" or not fired)  # a GPU is waited for once at most
            is_maskable = may_skip and loss.options["reduction"] == "none"
            _replace(graph, head, may_skip, find_mask(node.outputs[0], trained) if is_maskable else None)
            trained = trained_values(graph)
            fired.append("projected_cross_entropy")
    return fired


def _trace_logits(head: _Head) -> bool:
    """Walk up from the loss: past views and casts, at most one tanh and constant factors, then a bias, to a MatMul."""
    value, axis, factor, cap = head.loss.scores, head.loss.axis, 1.0, 0.0
    while (node := value.producer()) is not None and axis < rank_of(value):
        head.steps.append((value, axis))
        operator, inputs, is_last = operator_of(node), inputs_of(node), axis == rank_of(value) - 1
        if head.loss.reads_log_softmax and not head.normalized and operator not in _RESPELLINGS:
            if operator != "LogSoftmax" or node.attributes.get_int("axis", -1) % rank_of(value) != axis:
                return False
            head.normalized, value = len(head.steps), inputs[0]
            continue
        if operator == "MatMul":
            head.loss.options |= {"scale": factor, "cap": cap}
            if head.bias is not None and head.bias.dtype != value.dtype:
                head.loss.options["wide_bias"] = 1
            return is_last and rank_of(inputs[1]) == 2
        if operator in ("Mul", "Add") and rank_of(inputs[0]) < rank_of(inputs[1]):
            inputs.reverse()
        if not inputs or not rank_of(inputs[0]):
            return False
        source = inputs[0]
        if operator == "Transpose":
            axis = node.attributes["perm"].as_ints()[axis]
        elif operator == "Reshape" and is_last and shape_of(source)[-1] == shape_of(value)[-1]:
            axis = rank_of(source) - 1
        elif operator == "Slice" and (axes := constant_of([*node.inputs, None][3])) is not None:
            if axis in axes % rank_of(value):
                return False
        elif operator not in ("Identity", "Cast", "ortmodule::Copy"):
            number = constant_of(inputs[1], 1) if operator in ("Mul", "Div") else None
            if head.bias is not None or shape_of(source) != shape_of(value):
                return False
            if number is not None and 0 < abs(number.item()) < float("inf"):
                factor *= float(number.item()) ** (1 if operator == "Mul" else -1)
            elif operator == "Tanh" and not cap:
                factor, cap = 1.0, factor
            elif operator == "Add" and is_last and shape_of(inputs[1]) == shape_of(value)[-1:]:
                head.bias = inputs[1]
            else:
                return False
            head.finished = head.finished or len(head.steps)
        value = source
    return False


def _can_fuse(head: _Head, trained: set[ir.Value]) -> bool:
    values, weights = [value for value, _ in head.steps], head.loss.class_weights
    product, (scores, *_) = values[-1], values
    classes, operands = shape_of(product)[-1], [*values, head.loss.labels, weights, head.bias]
    return (
        isinstance(classes, int)
        and LEAST_CLASSES <= classes <= MOST_CLASSES
        and product.dtype in (FLOAT, *HALVES)
        and all(value.dtype in (FLOAT, product.dtype) for value in values)
        and all(value is None or device_of(value) == device_of(product) for value in operands)
        and (weights is None or type_of(weights)[:2] == (scores.dtype, (classes,)))
        and not any(value.is_graph_output() or len(value.uses()) > 1 for value in values[: head.normalized])
        # Another gradient into the logits would need the projection's backward anyway.
        and all(trained.isdisjoint(reader.outputs) for reader in _other_readers(head))
        and not any(_moves_rows(value) for value in values[_read_position(head) :] if _is_read(head))
    )


def _read_position(head: _Head) -> int:
    """Of the value among `steps` that the node reads as logits. Their gradient must pass every result on the way."""
    results = [position for position, (value, _) in enumerate(head.steps) if value.is_graph_output()]
    return min([(head.finished or len(head.steps)) - 1, *results])


def _other_readers(head: _Head) -> list[ir.Node]:
    own = {*head.loss.nodes, *(value.producer() for value, _ in head.steps)}
    return [reader for value, _ in head.steps for reader in value.consumers() if reader not in own]


def _is_read(head: _Head) -> bool:
    return any(value.is_graph_output() for value, _ in head.steps) or bool(_other_readers(head))


def _moves_rows(value: ir.Value) -> bool:
    return operator_of(value.producer()) in ("Slice", "Transpose")


def _replace(graph: ir.Graph, head: _Head, skips_rows: bool, mask: Mask | None) -> None:
    loss, product, last = head.loss, head.steps[-1][0], head.loss.nodes[0]
    if mask is not None:  # it may be computed later than the loss
        graph.insert_before(mask.reader, [last, *mask.way])
    g = Builder(graph, before=last)
    g.facts.source = facts(last).source
    x, weight = inputs_of(product.producer())  # type: ignore[arg-type]
    count, classes = product_of(shape_of(x)[:-1]), shape_of(product)[-1]
    targets = loss.labels if loss.is_soft else None
    if targets is not None:
        loss.labels = g.full(Type(INT64, shape_of(targets)[:-1], device_of(x)), 0)
    in_order = product_of(shape_of(loss.labels)) == count and not any(_moves_rows(value) for value, _ in head.steps)
    places = None if in_order else _places(g, head)

    def by_row(value: ir.Value, elsewhere: int) -> ir.Value:
        """Labels move to the projection's rows, so that the logits need not move to theirs."""
        value = g.reshape(value, (product_of(shape_of(loss.labels)),))
        if places is None:
            return value
        rows = g.full(Type(dtype_of(value), (count,), device_of(x)), elsewhere)
        return g.ScatterElements(rows, places, value, like=rows)

    needed = None
    if mask is not None:
        is_unread = g.Equal(mask.value, mask.unread)
        needed = by_row(g.Not(g.expand(is_unread, shape_of(mask.reader.outputs[0]))), 0)
    logits = g.reshape(head.steps[_read_position(head)][0], (count, classes)) if _is_read(head) else None
    outputs = [graph.outputs.index(value) for value, _ in head.steps if value.is_graph_output()]
    watch = new_watch(g, outputs) if outputs else None

    layer = [g.reshape(x, (count, shape_of(x)[-1])), _uncast(g, flip(g, weight)), head.bias and _uncast(g, head.bias)]
    operands = [*layer, by_row(loss.labels, loss.options["ignore_index"]), loss.class_weights, logits, watch, needed]
    if targets is not None:
        targets = g.reshape(targets, (labelled := product_of(shape_of(loss.labels)), classes))
        if places is not None:
            numbers = g.Range(g.size(0), g.size(labelled), g.size(1), like=type_of(places))
            targets = g.Gather(targets, by_row(numbers, 0), shape=(count, classes))
        operands.append(targets)
    each = loss.options["reduction"] == "none"
    used = Type(INT64, (ir.SymbolicDim(None),), device_of(x))
    types = [Type(FLOAT, (count,) * each, used.device), used, Type(FLOAT, (*used.shape, 2), used.device)]
    value = g.node(PROJECTED_LOSS, operands, types, skips_rows=int(skips_rows), **loss.options).outputs[0]
    if each and places is not None:
        value = g.Gather(value, places, shape=shape_of(places))
    result, value = last.outputs[0], g.Neg(value) if loss.is_negated else value
    result.replace_all_uses_with(g.reshape(g.cast(value, dtype_of(result)), shape_of(result)))
    disconnect(last)
    graph.remove(last)


def _places(g: Builder, head: _Head) -> ir.Value:
    """For each label, the number of its row in the projection: the numbers take the way that the logits take."""
    product = head.steps[-1][0]
    count = product_of(shape_of(product)[:-1])
    places = g.Range(g.size(0), g.size(count), g.size(1), like=Type(INT64, (count,), device_of(product)))
    for value, axis in reversed(head.steps):
        shape = tuple(1 if index == axis else dim for index, dim in enumerate(shape_of(value)))
        if (node := value.producer()) and _moves_rows(value):
            like = type_of(places)._replace(shape=shape)
            places = g.op(node.op_type, places, *node.inputs[1:], like=like, **attributes_of(node))
        places = g.reshape(places, shape)
    if len(shape := shape_of(head.loss.labels)) == rank_of(places) and shape != shape_of(places):
        axes, like = list(range(len(shape))), type_of(places)._replace(shape=shape)
        places = g.Slice(places, [0] * len(axes), shape, axes, [1] * len(axes), like=like)
    return g.reshape(places, (product_of(shape_of(places)),))


def _uncast(g: Builder, value: ir.Value) -> ir.Value:
    """The float32 value behind a 16-bit copy. The kernels round it as they read it."""
    node = value.producer()
    if operator_of(node) == "Transpose" and node is not None and rank_of(value) == 2:
        return g.transpose(_uncast(g, inputs_of(node)[0]), node.attributes["perm"].as_ints())
    source = source_of(value, "Cast")
    return source if source and source.dtype == FLOAT and device_of(source) != HOST else value
