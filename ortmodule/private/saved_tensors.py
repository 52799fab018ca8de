"""Writes to tensors that eager's backward would read. A graph has values, not memory, so it would not notice them.

Dynamo has already run the code on fake tensors with autograd on, so autograd itself says what eager saves.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from ortmodule.fallback import Uncapturable
from ortmodule.private import internals
from ortmodule.private.dtensor import is_group, local_of
from ortmodule.private.dynamo.subgraphs import is_checkpoint
from ortmodule.private.fakes import HigherOrderOperator, enable_python_dispatcher, fake_like


class FailsInBackward(Uncapturable):
    """Eager's backward raises its in-place error, which is the user's to see."""


class StandIn(torch.autograd.Function):
    """On fake tensors, for a block that is not run: it has results like `examples`, and saves what that saves."""

    @staticmethod
    def forward(ctx: Any, examples: Sequence[tuple[Tensor, bool]], saved: Sequence[bool], *inputs: Any) -> Any:
        results = [fake_like(example) for example, _ in examples]
        ctx.mark_non_differentiable(*(x for x, (_, requires_grad) in zip(results, examples) if not requires_grad))
        ctx.save_for_backward(*itertools.compress([*inputs, *results], saved))
        return tuple(results)


def check_saved_tensors(module: fx.GraphModule, hidden_writes: Sequence[tuple[fx.Node, str]]) -> None:
    """`hidden_writes` are the nodes that write through `.data`, each with the user's line."""
    first_saved: dict[StorageWeakRef, int] = {}
    try:
        for time, x in _saved_by_eager(_examples(module.graph.output_node().all_input_nodes)):
            storage = storage_of(x)
            first_saved[storage] = min(time, first_saved.get(storage, time))
    except RuntimeError as error:
        if "inplace operation" not in str(error):
            raise
        # What a checkpoint seems to save, eager computes again, so it may well run.
        kind = Uncapturable if any(map(is_checkpoint, module.graph.nodes)) else FailsInBackward
        raise kind("forward changes a tensor in place that backward needs") from None
    for node, place in hidden_writes:
        earlier = _examples(itertools.takewhile(functools.partial(operator.is_not, node), module.graph.nodes))
        now = max((x.grad_fn._sequence_nr() for x in earlier if x.grad_fn and x.grad_fn.next_functions), default=-1)
        for x in _examples(node.all_input_nodes[:1]):
            if first_saved.get(storage_of(x), now + 1) <= now:
                raise Uncapturable("a write through .data changes a tensor that backward reads", place)


def saved_storages(module: fx.GraphModule) -> set[StorageWeakRef]:
    """The memory that eager's backward reads. A checkpoint or a Function is taken to read all that it is given."""
    saved = [x for _, x in _saved_by_eager(_examples(module.graph.output_node().all_input_nodes))]
    for node in module.graph.nodes:
        if isinstance(node.target, HigherOrderOperator):
            saved += _examples(node.all_input_nodes)
    return set(map(storage_of, saved))


def count_until_last_saving(nodes: Sequence[fx.Node]) -> int:
    """How many of a graph's calls have run when eager has saved all that it saves. The last node is the output."""
    last = max((time for time, _ in _saved_by_eager(_examples(nodes[-1].all_input_nodes))), default=-1)
    sees_checkpoints = internals.checkpoint_pack_hook() is not None  # one inside another saves only before it runs
    count, is_found, seen = 0, last < 0, set[int]()
    for number, node in enumerate(nodes, 1):
        examples = [x for x in _examples([node]) if id(x) not in seen]
        seen.update(map(id, examples))
        times = [x.grad_fn._sequence_nr() for x in examples if x.grad_fn]
        # A later write gives an example a later number, so the first that is late enough may be too early.
        if times and (max(times) <= last or not is_found):
            count, is_found = number, max(times) >= last
        if times and isinstance(node.target, HigherOrderOperator) and not (sees_checkpoints and is_checkpoint(node)):
            count = number
    return count


def is_stand_in(node: fx.Node) -> bool:
    return any(getattr(x.grad_fn, "_forward_cls", None) is StandIn for x in _examples([node]))


def renew_examples(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Runs every node on fake tensors, as Dynamo would have without stand-ins."""
    placeholders = module.graph.find_nodes(op="placeholder")
    arguments = [x if is_group(x) else node.meta["example_value"] for x, node in zip(inputs, placeholders)]
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    fake_mode = local_of(_examples(module.graph.nodes)[0]).fake_mode
    grad_mode = torch.set_grad_enabled(torch.is_grad_enabled())  # which puts it back
    with fake_mode, grad_mode, enable_python_dispatcher(), internals.without_saved_tensor_hooks():
        interpreter.run(*arguments)
    for node, example in interpreter.env.items():
        if _examples([node]):
            node.meta["example_value"] = example


def storage_of(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(local_of(x).untyped_storage())


def _examples(nodes: Iterable[fx.Node]) -> list[Any]:
    return [x for x in internals.leaves([node.meta.get("example_value") for node in nodes]) if isinstance(x, Tensor)]


def _saved_by_eager(results: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
    return saved_by([x.grad_fn for x in results])


def saved_by(functions: Sequence[Any], also: Sequence[str] = (), since: int = 0) -> Iterator[tuple[int, Tensor]]:
    """Each tensor that these autograd nodes and those before them saved, with the sequence number of its node.

    `also` are further attributes to look in. Nodes with a number below `since` are left out.
    """
    pending, seen = list(functions), set()
    while pending:
        if (function := pending.pop()) is not None and function not in seen and function._sequence_nr() >= since:
            seen.add(function)
            pending.extend(following for following, _ in function.next_functions)
            names = ("saved_tensors",) if _has_own_context(function) else (*_saved_names(function.__class__), *also)
            with enable_python_dispatcher():  # or unpacking a DTensor would look its symbolic sizes up in a cache
                values = internals.leaves([getattr(function, name, None) for name in names])
            yield from ((function._sequence_nr(), x) for x in values if isinstance(x, Tensor) and not x.is_sparse)


def _has_own_context(function: Any) -> bool:
    """Whether it is a stand-in's node, or that of an operator from `torch.library`."""
    kind = getattr(function, "_forward_cls", object)
    return kind is StandIn or kind.__name__.startswith("GeneratedBackwardFor")


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_") and "tensors" not in name]
