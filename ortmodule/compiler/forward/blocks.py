"""Finds the blocks that a forward graph repeats, and has backward compute each again instead of keeping its values.

The graph is read as a word, with one letter for each matrix product, convolution, attention and sum of two tensors.
Up to the end of its last long repeat, it is cut at its waists: the places that the fewest tensors pass. A transformer
has one after each attention and one after each feed-forward layer.
"""

import bisect
import itertools
import math

import numpy as np
import onnx_ir as ir

from graph_transformers.facts import facts
from ortmodule.graph.sizes import estimated_size
from ortmodule.graph.values import can_have_gradient, inputs_of, is_state, rank_of, shape_of
from ortmodule.settings import Settings

_HEAVY = ("MatMul", "Conv", "Attention")
_LEAST_SHARE = 0.15  # of the word. A shorter repeat is chance, such as two products at the end.


def recompute_blocks(graph: ir.Graph, settings: Settings) -> list[str]:
    """Mark the nodes as those of checkpointed regions are marked."""
    if not settings.memory_opt_level:
        return []
    nodes = list(graph)
    places = [index for index, node in enumerate(nodes) if _is_letter(node)]
    _, word = np.unique([nodes[index].op_type for index in places], return_inverse=True)
    repeated, longest_period = 0, 0
    while True:
        start, end, period = _longest_repeat(word[repeated:])
        if end - start <= _LEAST_SHARE * len(word):
            break
        repeated, longest_period = repeated + end, max(longest_period, period)
    if not repeated:
        return []

    passing = _tensors_passing(graph, places, longest_period)
    gaps = itertools.pairwise([*places, len(nodes)][: repeated + 1])
    narrowest = [min(range(start + 1, end + 1), key=passing.__getitem__) for start, end in gaps]
    fewest = max(1, min(passing[index] for index in narrowest[:-1]))
    waists = [index for index in narrowest if passing[index] <= fewest]
    letters = [nodes[index] for index in places[:repeated]]
    cuts = waists[:: -_waists_per_region(letters, len(waists))][::-1]
    for index, node in enumerate(nodes[: cuts[-1]]):
        facts(node).recompute = f"block {bisect.bisect(cuts, index)}"
    return ["recomputed_block"] * len(cuts)


def _is_letter(node: ir.Node) -> bool:
    if node.op_type != "Add":
        return node.op_type in _HEAVY
    a, b = inputs_of(node)
    return _is_activation(a) and shape_of(a) == shape_of(b)


def _is_activation(value: ir.Value) -> bool:
    return can_have_gradient(value) and rank_of(value) > 1


def _tensors_passing(graph: ir.Graph, places: list[int], period: int) -> list[int]:
    """Before each node and after the last: how many activations earlier nodes have made and later ones read.

    Those that outlive a period, such as a mask or an encoder's result, are kept anyway, and do not count.
    """
    position = {node: index for index, node in enumerate(graph)}
    born = {value: -1 for value in graph.inputs if not is_state(value)}
    born |= {value: index for node, index in position.items() for value in node.outputs}
    changes = [0] * (len(position) + 2)
    for value, index in born.items():
        last = max((position[reader] for reader in value.consumers()), default=index)
        if _is_activation(value) and bisect.bisect(places, last) - bisect.bisect(places, index) <= period:
            changes[index + 1] += 1
            changes[last + 1] -= 1
    return list(itertools.accumulate(changes))


def _waists_per_region(letters: list[ir.Node], waists: int) -> int:
    """Memory holds a tensor for each cut, and one region with its gradients. The sum is least when these are equal."""
    sizes = sorted(estimated_size(shape_of(node.outputs[0])) for node in letters)
    between_waists, at_a_waist = 2 * sum(sizes) / waists, sizes[len(sizes) // 2]
    return max(1, round(math.sqrt(waists * at_a_waist / max(between_waists, 1))))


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
