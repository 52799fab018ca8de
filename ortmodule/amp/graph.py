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
    """From `found, factor, gradient_0, total_0, gradient_1...` to the new `found, total_0, total_1...`.

    Every operator is elementwise or reduces to one number, so the tensors are declared flat and any shapes will do.
    """
    graph = new_graph("unscale")
    g = Builder(graph)

    def new_input(name: str, dtype: ir.DataType, *shape: ir.SymbolicDim) -> ir.Value:
        graph.inputs.append(new_value(Type(dtype, shape, "cpu"), name))
        return graph.inputs[-1]

    found, factor = new_input("found", ir.DataType.INT32), new_input("factor", FLOAT)
    totals = []
    for index, dtype in enumerate(dtypes):
        size = ir.SymbolicDim(f"size_{index}")
        gradient = new_input(f"gradient_{index}", ONNX_DTYPES[dtype], size)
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
        inputs = [*chain[0].inputs[:2], *(value for node in chain for value in node.inputs[2:])]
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
    return emit(graph, feeds, fetches, owned={}, fast=True), feeds, fetches


def run(dtypes: tuple[torch.dtype, ...], inputs: Sequence[Tensor | None]) -> list[Any]:
    program, feeds, fetches = program_for(dtypes)
    values = dict(zip(feeds, inputs, strict=True))
    program.run(values, [])
    return [values[name] for name in fetches]


@kernel("ortmodule::MultiTensorUnscale", view=True, fast=True)
def multi_tensor_unscale(found: Tensor, factor: Tensor, *pairs: Tensor | None) -> list[Tensor | None]:
    """Updates the flag and the totals in place. As in autograd, None stands for a gradient of zeros."""
    gradients, totals = pairs[::2], list(pairs[1::2])
    present = [(index, gradient) for index, gradient in enumerate(gradients) if gradient is not None]
    added = [(gradient, total) for index, gradient in present if (total := totals[index]) is not None]
    if added:
        sources, sums = zip(*added)
        found.masked_fill_(multi_tensor.scale(sources, sums, factor, add=True), 1)
    if created := {index: gradient for index, gradient in present if totals[index] is None}:
        targets = float32_like(list(created.values()))
        found.masked_fill_(multi_tensor.scale(list(created.values()), targets, factor), 1)
        for index, target in zip(created, targets):
            totals[index] = target
    return [found, *totals]


def float32_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous views of one new buffer."""
    starts = [0, *itertools.accumulate(-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)]
    flat = buffers.empty([starts[-1]], torch.float32, tensors[0].device)
    return [flat.as_strided(*_contiguous(tensor.shape), start) for tensor, start in zip(tensors, starts)]


@functools.lru_cache(maxsize=4096)
def _contiguous(shape: torch.Size) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(shape), torch.empty(shape, device="meta").stride()
