"""Writes to tensors that eager's backward would read. A graph has values, not memory, so it would not notice them.

Dynamo has already run the code on fake tensors with autograd on, so autograd itself says what eager saves.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from ortmodule.capture import internals
from ortmodule.fallback import Uncapturable


class FailsInBackward(Uncapturable):
    """Eager's backward raises its in-place error, which is the user's to see."""


def check_saved_tensors(module: fx.GraphModule, hidden_writes: Sequence[tuple[fx.Node, str]]) -> None:
    """`hidden_writes` go through `.data`, to memory that the graph had already read or made; each has its place."""
    results = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    try:
        saved = {StorageWeakRef(x.untyped_storage()) for x in _saved_by_eager(results)}
    except RuntimeError as error:
        if "inplace operation" not in str(error):
            raise
        raise FailsInBackward("forward changes a tensor in place that backward needs") from None
    for node, place in hidden_writes:
        examples = internals.leaves([source.meta.get("example_value") for source in node.all_input_nodes[:1]])
        if any(isinstance(x, Tensor) and StorageWeakRef(x.untyped_storage()) in saved for x in examples):
            raise Uncapturable("a write through .data changes a tensor that backward reads", place)


def _saved_by_eager(results: Sequence[Any]) -> Iterator[Tensor]:
    pending, seen = [x.grad_fn for x in results if isinstance(x, Tensor)], set()
    while pending:
        if (function := pending.pop()) is not None and function not in seen:
            seen.add(function)
            pending.extend(following for following, _ in function.next_functions)
            values = [getattr(function, name) for name in _saved_names(type(function))]
            yield from (x for x in internals.leaves(values) if isinstance(x, Tensor) and not x.is_sparse)


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_") and "tensors" not in name]
