"""From a cluster of ONNX nodes to the one node that runs its generated kernel."""

from collections.abc import Container

import onnx_ir as ir
import torch

from graph_transformers.facts import facts
from graph_transformers.inference import constant_of
from ortmodule.compiler.fusion.clusters import Cluster
from ortmodule.compiler.fusion.names import kernel_name, most_telling
from ortmodule.compiler.fusion.roles import (
    ROW_REDUCTIONS,
    Kind,
    is_by_channel,
    is_narrow,
    is_number,
    operands_of,
    reduced_axes,
    role_of,
)
from ortmodule.graph.builder import Builder as GraphBuilder
from ortmodule.graph.builder import broadcast
from ortmodule.graph.sizes import estimated_size
from ortmodule.graph.values import (
    DOUBLE,
    HOST,
    INT64,
    TORCH_DTYPES,
    device_of,
    dtype_of,
    new_value,
    operator_of,
    rank_of,
    shape_of,
    source_of,
    type_of,
)
from ortmodule.operators.channels import PIXEL_SUM
from ortmodule.operators.fused import describe
from ortmodule.operators.table import traits_of
from ortmodule_kernels.generated import Builder, Output, kernel_for

_LARGE = 1 << 16  # elements


def fused_nodes(
    graph: ir.Graph, cluster: Cluster, needed: Container[ir.Value], replaced: dict[ir.Value, ir.Value]
) -> list[ir.Node]:
    """The nodes that take over the cluster's `needed` results, noted in `replaced`; none if it is best left alone."""
    inside = set(cluster.nodes)
    read = dict.fromkeys(v for node in cluster.nodes for v in operands_of(node) if v.producer() not in inside)
    tensors = [value for value in read if not is_number(value)]
    numbers = [value for value in read if device_of(value) == HOST]
    results = [node.outputs[0] for node in cluster.nodes if node.outputs[0] in needed and node not in cluster.borrowed]
    if not (results and tensors and _is_worthwhile(cluster)) or _decides_an_integer(cluster, results):
        return []
    # A kernel finds its shape by broadcasting its tensors.
    if [dim == 1 for dim in broadcast(*map(shape_of, tensors))] != [dim == 1 for dim in cluster.frame]:
        return []

    b = Builder()
    steps = {value: _argument(b, value, cluster) for value in read}
    outputs: dict[ir.Value, Output] = {}
    for node in cluster.nodes:
        value, operands = node.outputs[0], [steps[operand] for operand in operands_of(node)]
        dtype, role = TORCH_DTYPES[dtype_of(value)], role_of(node)
        assert role is not None
        if node.op_type == "Concat":
            outputs[value] = Output(tuple(operands), dtype)
        elif operator_of(node) == PIXEL_SUM:
            by_sample = bool(node.attributes.get_int("by_sample"))
            outputs[value] = Output(tuple(operands), dtype, summed=True, by_channel=True, by_sample=by_sample)
        elif role.kind is Kind.FINAL:
            wide = not is_narrow(role.frame)
            if wide and len(role.frame) - 1 in (reduced_axes(node) or ()):
                operands, wide = [b.apply("sum", *operands, dtype=torch.float32)], False
            outputs[value] = Output(tuple(operands), dtype, wide, summed=True)
        else:
            reduction = ROW_REDUCTIONS.get(node.op_type)
            steps[value] = (
                b.apply(reduction, *operands) if reduction else traits_of(node).formula(b, node, *operands)  # type: ignore[misc]
            )
            outputs[value] = Output((steps[value],), dtype, shape_of(value) == cluster.frame and value.dtype != INT64)

    results.sort(key=lambda value: outputs[value].summed)
    group = b.finish([outputs[value] for value in results], kernel_name(cluster.nodes))
    fused = ir.node(
        "FusedGroup",
        [*tensors, *numbers],
        {"group": describe(group)},
        domain="ortmodule",
        outputs=[new_value(type_of(value), value.name) for value in results],
    )
    facts(fused).source = facts(most_telling(cluster.nodes)[0]).source
    kernel_for(group, device_of(results[0]).partition(":")[0])  # starts the compiler
    nodes = [fused]
    for old, new, output in zip(results, fused.outputs, group.outputs):
        if output.summed and not output.by_channel and (missing := rank_of(old) - output.wide):
            new.name, new.shape = None, ir.Shape(shape_of(old)[missing:])
            axes = GraphBuilder(graph).sizes(range(missing))
            nodes.append(ir.node("Unsqueeze", [new, axes], outputs=[new := new_value(type_of(old), old.name)]))
        replaced[old] = new
    return nodes


def _argument(b: Builder, value: ir.Value, cluster: Cluster) -> int:
    dtype = torch.float32 if value.dtype == DOUBLE else TORCH_DTYPES[dtype_of(value)]
    if device_of(value) == HOST:
        return b.number(dtype)
    if is_number(value) and (data := constant_of(value)) is not None:
        return b.constant(data.item(), dtype)
    source = source_of(value, "Expand") or value
    along_channels = is_by_channel(source) and cluster.axis != -1  # a guess, which spares compiling twice
    return b.tensor(dtype, wide=along_channels or not any(is_narrow(shape_of(x)) for x in (value, source)))


def _is_worthwhile(cluster: Cluster) -> bool:
    """A launch costs about two of ATen's. On the CPU even one large node gains, by not page-faulting its result in."""
    if estimated_size(cluster.frame) < _LARGE:
        return len(cluster.nodes) >= 3
    return len(cluster.nodes) >= 2 or device_of(cluster.nodes[0].outputs[0]) == "cpu"


def _decides_an_integer(cluster: Cluster, results: list[ir.Value]) -> bool:
    """In `log(x).long()`, a last bit that differs from ATen's could choose another bucket."""
    users = [user for value in results for user in value.consumers()]
    to_integer = any(user.op_type == "Cast" and user.outputs[0].dtype == INT64 for user in users)
    truncated = to_integer or any(user.op_type in ("Floor", "Ceil") for user in users)
    return truncated and any(node.op_type in ("Log", "Exp") for node in cluster.nodes)
