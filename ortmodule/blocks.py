"""Finds the blocks that a forward graph repeats, and has backward compute each again instead of keeping its values.

The graph is read as a word, with one letter for each matrix product, convolution, attention and residual sum. Blocks
are the periods of its longest repeats, and they are cut where the fewest bytes are alive.
"""

import bisect
import itertools

import numpy as np
import onnx_ir as ir

from ortmodule.graph.sizes import estimated_size
from ortmodule.graph.values import HOST, device_of, dtype_of, inputs_of, rank_of, shape_of

_HEAVY = ("MatMul", "Conv", "Attention")
_LEAST_SHARE = 0.15  # of the word. A shorter repeat is chance, such as two products at the end.


def recompute_blocks(graph: ir.Graph) -> list[str]:
    """Mark each block as a checkpointed region is marked, and what leads up to one too. Gives a word for each block."""
    nodes = list(graph)
    places = [index for index, node in enumerate(nodes) if _is_letter(node)]
    _, word = np.unique([nodes[index].op_type for index in places], return_inverse=True)
    alive = _bytes_alive(nodes)
    # For the gap before each letter and after the last one, the node before which it is cheapest to cut.
    gaps = itertools.pairwise([-1, *places, len(nodes)])
    best = [min(range(start + 1, end + 1), key=alive.__getitem__) for start, end in gaps]

    cuts: set[int] = set()
    blocks, pending = 0, [(0, len(word))]
    while pending:
        first, last = pending.pop()
        start, end, period = _longest_repeat(word[first:last])
        if end - start > _LEAST_SHARE * len(word):
            count, slack = divmod(end - start, period)
            phases = [range(first + start + shift, first + end + 1, period) for shift in range(slack + 1)]
            edges = min(phases, key=lambda edges: sum(alive[best[edge]] for edge in edges[1:-1]))
            cuts.update(best[edge] for edge in edges)
            blocks += count
            pending += [(first, edges[0]), (edges[-1], last)]
    ordered = sorted(cuts)
    for index, node in enumerate(nodes[: max(cuts, default=0)]):
        node.metadata_props["recompute"] = f"block {bisect.bisect(ordered, index)}"
    return ["recomputed_block"] * blocks


def _is_letter(node: ir.Node) -> bool:
    if node.op_type != "Add":
        return node.op_type in _HEAVY
    a, b = inputs_of(node)
    return rank_of(a) > 1 and shape_of(a) == shape_of(b) and dtype_of(a).is_floating_point()


def _bytes_alive(nodes: list[ir.Node]) -> list[int]:
    """Before each node and after the last: the size of what earlier nodes have made and later ones read."""
    position = {node: index for index, node in enumerate(nodes)}
    changes = [0] * (len(nodes) + 2)
    for index, node in enumerate(nodes):
        for value in node.outputs:
            if device_of(value) != HOST:
                last = max((position[reader] for reader in value.consumers()), default=index)
                size = estimated_size(shape_of(value)) * dtype_of(value).bitwidth
                changes[index + 1] += size
                changes[(len(nodes) if value.is_graph_output() else last) + 1] -= size
    return list(itertools.accumulate(changes))


def _longest_repeat(word: np.ndarray) -> tuple[int, int, int]:
    """The start, end and period of the stretch that has most letters in two or more equal periods."""
    found, most = (0, 0, 1), 0
    for period in range(1, len(word) // 2 + 1):
        breaks = np.flatnonzero(np.concatenate([[True], word[period:] != word[:-period], [True]]))
        longest = np.diff(breaks).argmax()
        start, end = int(breaks[longest]), int(breaks[longest + 1]) - 1 + period
        if (count := (end - start) // period) > 1 and count * period > most:
            found, most = (start, end, period), count * period
    return found
