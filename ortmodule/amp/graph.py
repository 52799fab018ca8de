"""The unscale step as an ONNX graph: written out for each gradient, fused by a rule, and merged into one node."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers import apply_rules, builtin_rules
from graph_transformers.passes import remove_dead_nodes, sort_nodes
from ortmodule.executor.program import Program, emit
from ortmodule.graph.builder import Builder, new_graph
from ortmodule.graph.values import BOOL, FLOAT, ONNX_DTYPES, Type, name_of, new_value, operator_of, type_of
from ortmodule.operators.table import kernel
from ortmodule_kernels import buffers, multi_tensor

_ALIGNMENT = 16  # elements between the starts of new gradients, so that a GPU can use vector stores


def plain_graph(dtypes: Sequence[torch.dtype]) -> ir.Graph:
    """From `found, factor, *gradients, *totals` to the new `found, *totals`.

    Every operator is elementwise or reduces to one number, so the tensors are declared flat and any shapes will do.
    """
    graph = new_graph("unscale")
    g = Builder(graph)

    def new_input(name: str, dtype: ir.DataType, *shape: ir.SymbolicDim) -> ir.Value:
        graph.inputs.append(new_value(Type(dtype, shape, "cpu"), name))
        return graph.inputs[-1]

    found, factor = new_input("found", ir.DataType.INT32), new_input("factor", FLOAT)
    sizes = [ir.SymbolicDim(f"size_{index}") for index in range(len(dtypes))]
    gradients = [new_input(f"gradient_{i}", ONNX_DTYPES[dtypes[i]], size) for i, size in enumerate(sizes)]
    totals = []
    for index, (gradient, size) in enumerate(zip(gradients, sizes)):
        total = new_input(f"total_{index}", FLOAT, size)
        wide = g.Cast(gradient, to=FLOAT, like=total)
        totals.append(g.Add(total, g.Mul(wide, factor, like=total), like=total))
        mask = Type(BOOL, (size,), "cpu")
        not_finite = g.Or(g.IsInf(wide, like=mask), g.IsNaN(wide, like=mask), like=mask)
        found = g.Where(g.ReduceMax(not_finite, keepdims=0, like=Type(BOOL, (), "cpu")), 1, found, like=found)
    graph.outputs.extend([found, *totals])
    return graph


def merge_unscales(graph: ir.Graph) -> None:
    """Make one `MultiTensorUnscale` of each chain of `Unscale` nodes that share a factor and only pass a flag along."""
    chains: dict[ir.Value | None, list[ir.Node]] = {}  # by the flag that each ends in
    for node in graph:
        if operator_of(node) == "ortmodule::Unscale":
            found, factor = node.inputs[:2]
            last = chains[found][-1] if found in chains else None
            joins = last is not None and last.inputs[1] is factor and _feeds_only_a_flag(last)
            chain = chains[node.outputs[0]] = chains.pop(found) if joins else []
            chain.append(node)
    for chain in chains.values():
        inputs = [*chain[0].inputs[:2], *(node.inputs[slot] for slot in (2, 3) for node in chain)]
        old = [chain[-1].outputs[0], *(node.outputs[1] for node in chain)]
        new = {value: new_value(type_of(value), value.name) for value in old}
        graph.append(ir.Node("ortmodule", "MultiTensorUnscale", inputs, outputs=list(new.values())))
        for slot, value in enumerate(graph.outputs):
            graph.outputs[slot] = new.get(value, value)
        for value in old:
            value.replace_all_uses_with(new[value])
    remove_dead_nodes(graph)
    sort_nodes(graph)


def _feeds_only_a_flag(node: ir.Node) -> bool:
    found, total = node.outputs
    return len(found.uses()) == 1 and not found.is_graph_output() and not total.uses()


@functools.lru_cache(maxsize=32)
def program_for(dtypes: tuple[torch.dtype, ...]) -> tuple[Program, list[str], list[str]]:
    """With the names of its inputs and outputs."""
    graph = plain_graph(dtypes)
    apply_rules(graph, builtin_rules("unscale"))
    merge_unscales(graph)
    feeds, fetches = [name_of(value) for value in graph.inputs], [f"result_{i}" for i in range(len(graph.outputs))]
    return emit(graph, feeds, fetches, owned={}, fast=True, is_forward=False), feeds, fetches


def run(dtypes: tuple[torch.dtype, ...], inputs: Sequence[Tensor | None]) -> list[Any]:
    program, feeds, fetches = program_for(dtypes)
    values = dict(zip(feeds, inputs, strict=True))
    program.run(values, [])
    return [values[name] for name in fetches]


@kernel("ortmodule::MultiTensorUnscale", aliases=True, fast=True)
def multi_tensor_unscale(found: Tensor, factor: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Updates the flag and the totals in place. As in autograd, None stands for a gradient of zeros."""
    gradients, totals = tensors[: len(tensors) // 2], list(tensors[len(tensors) // 2 :])
    added: list[int] = []
    created: list[int] = []
    for row, gradient in enumerate(gradients):
        if gradient is not None:
            (created if totals[row] is None else added).append(row)
    for rows in filter(None, (added, created)):
        sources = [gradients[row] for row in rows]
        targets = [totals[row] for row in rows] if rows is added else _float32_like(sources)
        found.masked_fill_(multi_tensor.scale(sources, targets, factor, add=rows is added), 1)
        for row, target in zip(rows, targets):
            totals[row] = target
    return [found, *totals]


def _float32_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous views of one new buffer."""
    size, places = _places(tuple([tensor.shape for tensor in tensors]))
    return list(itertools.starmap(buffers.empty([size], torch.float32, tensors[0].device).as_strided, places))


@functools.lru_cache(maxsize=32)
def _places(shapes: tuple[torch.Size, ...]) -> tuple[int, list[tuple[Any, ...]]]:
    """The size of the buffer, and the shape, strides and start of each view."""
    *starts, size = 0, *itertools.accumulate(-(-shape.numel() // _ALIGNMENT) * _ALIGNMENT for shape in shapes)
    strides = [tuple(shape[axis + 1 :].numel() for axis in range(len(shape))) for shape in shapes]
    return size, list(zip(map(tuple, shapes), strides, starts))
