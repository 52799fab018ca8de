"""Which of a file's initializers are weights. Exporters store a model's buffers and constants in the same way."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.graph.values import name_of

# From this input on, floats configure the operator. They are not weights.
_FIRST_SETTING = {"Resize": 1, "Upsample": 1, "Dropout": 1, "Range": 0, "OneHot": 1, "Clip": 1, "Pad": 1}
_FIRST_SETTING |= {"QuantizeLinear": 1, "DequantizeLinear": 1}
# Nor is a vector of one element here: optimizers store constants so.
_FIRST_SCALAR = _FIRST_SETTING | {"Where": 1, "Pow": 1, "Equal": 0, "Less": 0, "Greater": 0}

# The inputs that are tables of angles, weights of classes, or the scales of quantized tensors.
_TABLES = {"RotaryEmbedding": range(1, 4), "NegativeLogLikelihoodLoss": [2], "SoftmaxCrossEntropyLoss": [2]}
_TABLES |= {"MatMulIntegerToFloat": [2, 3], "DynamicQuantizeMatMul": [2]}
_TABLES |= dict.fromkeys(["QLinearMatMul", "QLinearConv", "QLinearAdd", "QLinearMul", "QGemm"], range(9))
_TABLES |= {"QLinearGlobalAveragePool": range(5)}
_QUANTIZED = {"DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"}

_MOVING = {"Identity", "Cast", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Flatten", "Transpose", "Expand", "Tile"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Sum", "Where", "Min", "Max", "Concat", "Gather", "Trilu"}
_SOFTMAXES = {"Softmax", "LogSoftmax", "Attention", "MultiHeadAttention"}
_HIDING = -100  # a score so far below the others counts for nothing in float32


def is_setting(value: ir.Value, x: Tensor) -> bool:
    first = _FIRST_SCALAR if x.numel() == 1 else _FIRST_SETTING
    configures = [index >= first.get(node.op_type, index + 1) for node, index in _uses(value, {"Identity"})]
    return bool(configures) and all(configures)


def is_fixed(value: ir.Value, x: Tensor) -> bool:
    """Whether a float tensor is a mask or a table, which training would ruin."""
    uses = list(_uses(value, _MOVING))
    if uses and all(index in _TABLES.get(node.op_type, ()) or _dequantizes(node) for node, index in uses):
        return True
    if not x.numel():
        return False
    low, high = (bound.item() for bound in x.aminmax())
    limit = min(torch.finfo(x.dtype).max, 1e30)
    if not -limit < low <= high < limit:  # NaN too
        return True
    is_matrix = sum(size > 1 for size in x.shape) > 1
    if (low, high) == (0, 1):  # not a vector: a bias or a gate may start so
        readers = {node.op_type for node, _ in uses}
        return is_matrix and "Mul" in readers and readers <= {"Mul", "Sub", "Shape"} and _holds_only(x, 0, 1)
    if low > _HIDING:
        return False
    if high == 0 and _holds_only(x, low, 0):
        return True
    return low <= 10 * _HIDING and (is_matrix or low == high) and _reaches_softmax(value)


def own_statistics(graph: ir.Graph) -> set[ir.Value]:
    """Exporters store equal tensors once. Each of batch normalization's statistics gets an initializer to itself."""
    statistics: set[ir.Value] = set()
    for node in [node for node in graph.all_nodes() if node.op_type == "BatchNormalization"]:
        for index, value in enumerate(node.inputs[3:5], 3):
            source: Any = value
            while (producer := source.producer()) is not None and producer.op_type == "Identity":
                source = producer.inputs[0]
            if not source.is_initializer():
                continue
            if len(list(_uses(source, {"Identity"}))) > 1:
                name = f"{name_of(value)}_{len(statistics)}"  # type: ignore[arg-type]
                source = ir.Value(name=name, const_value=source.const_value)
                graph.register_initializer(source)
            node.replace_input_with(index, source)
            statistics.add(source)
    return statistics


def _uses(value: ir.Value, through: set[str]) -> Iterator[tuple[ir.Node, int]]:
    """The readers of `value`, and in place of an operator in `through`, those of its result."""
    pending, seen = [value], set()
    while pending:
        for node, index in pending.pop().uses():
            if node.op_type not in through:
                yield node, index
            elif node not in seen:
                seen.add(node)
                pending += node.outputs


def _holds_only(x: Tensor, low: float, high: float) -> bool:
    return bool(((x == low) | (x == high)).all())


def _reaches_softmax(value: ir.Value) -> bool:
    return any(node.op_type in _SOFTMAXES for node, _ in _uses(value, _MOVING | _ARITHMETIC))


def _dequantizes(node: ir.Node) -> bool:
    """Whether it scales the sums of an integer product, or the scale of one of its operands."""
    sources = map(_source_of, node.inputs if node.op_type == "Mul" else ())
    return any(source and source.op_type in _QUANTIZED for source in sources)


def _source_of(value: ir.Value | None) -> ir.Node | None:
    maker = value.producer() if value else None
    return _source_of(maker.inputs[0]) if maker and maker.op_type == "Cast" else maker
