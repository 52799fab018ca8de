"""The operators that find a call's rows for `compiler/packing/`. The rows then move by `Gather` and its gradient.

    reach = Reach(bias, keep, [B, M, N])                       with the attributes of an attention
    spans, table, read, picks, ... = FindRows(sizes, *reads, *reaches)

Each grid has two of the `sizes`, and four of the results. `ortmodule_kernels.rows.search` explains them.
"""

import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.graph.values import attributes_of, device_of
from ortmodule.operators.attention import options_of
from ortmodule.operators.table import Call, Wants, binder, no_gradient, traits
from ortmodule.operators.tally import Savings
from ortmodule_kernels.rows import search

REACH, FIND_ROWS = "ortmodule::Reach", "ortmodule::FindRows"

no_gradient(REACH, FIND_ROWS)
traits(FIND_ROWS, needs_host=True)


@binder(REACH)
def _bind_reach(node: ir.Node) -> Call:
    keywords = {"options": options_of(node), "device": torch.device(device_of(node.outputs[0]))}
    return Call(search.reach, [Wants.TENSOR, Wants.TENSOR, Wants.PYTHON], keywords)


@binder(FIND_ROWS)
def _bind_find_rows(node: ir.Node) -> Call:
    """`reads`, `queries` and `keys` are indices of grids. `span_work` and `read_work` are each grid's for one row."""
    given, device, tally = attributes_of(node), torch.device(device_of(node.outputs[0])), Savings()
    reads, queries, keys = (given.get(name, ()) for name in ("reads", "queries", "keys"))

    def find_rows(sizes: list[int], *evidence: Tensor) -> list[Tensor]:
        grids = list(zip(sizes[::2], sizes[1::2]))
        links = list(map(search.Link, queries, keys, evidence[len(reads) :]))
        found = search.find(grids, list(zip(reads, evidence)), links, device)
        for (batch, length), rows, in_spans, in_read in zip(grids, found, given["span_work"], given["read_work"]):
            tally.add(batch * length, len(rows.spans), in_spans)
            tally.add(batch * length, len(rows.read), in_read)
        return [part for rows in found for part in rows]

    return Call(find_rows, [Wants.PYTHON] + [Wants.TENSOR] * (len(node.inputs) - 1), tally=tally)
