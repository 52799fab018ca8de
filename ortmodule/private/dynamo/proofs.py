"""Small programs that show a correction, and the private names under it, at work on this torch.

Each has its correction's name. It gets `captured`, which turns a function into one that goes through Dynamo and
records what became of it. This file counts as a user's, so that it is traced like one.
"""

import collections
import contextlib
import logging
import random
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ortmodule.private import autocast
from ortmodule.private.names import private
from ortmodule.private.saved_tensors import storage_of

_cache_entries = private("torch._C._dynamo.eval_frame._debug_get_cache_entry_list", "release")
_associative_scan = private("torch._higher_order_ops.associative_scan.associative_scan", "scans")

Captured = Callable[..., Any]


def _ones(size: int = 2) -> Tensor:
    return torch.ones(size, dtype=torch.float32, device="cpu", requires_grad=True)


def _ends_graph(run: Any, words: str, *arguments: Any) -> bool:
    run(*arguments)
    return any(cause.reason.startswith(words) for cause in run.causes)


def capture(captured: Captured) -> bool:
    def guarded(x: Tensor) -> Tensor:
        with contextlib.suppress(RuntimeError):
            x = x.sin()
        return x

    run = captured(lambda x: x.view(-1).tanh(), exports=True)
    run(_ones())
    return "Tanh" in run.operators and _ends_graph(captured(guarded), "an `except`", _ones())


def tensor_hooks(captured: Captured) -> bool:
    return _ends_graph(captured(lambda x: x.sin().register_hook(torch.neg)), "a hook is registered", _ones())


class _Keeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Any) -> Tensor:
        if kept is None:
            ctx.set_materialize_grads(False)
        ctx.kept = kept
        return x.sin()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return dy, None


def custom_functions(captured: Captured) -> bool:
    run = captured(lambda x, kept: _Keeps.apply(x, kept))
    for kept in (None, dict[str, int](), 1):
        run(_ones(), kept)
    return run.operators.count("autograd_function_apply") == 1


def checkpoints(captured: Captured) -> bool:
    run = captured(lambda x: checkpoint(lambda y: y.cos(), x.sin(), use_reentrant=True))
    run.trace_only(_ones().detach())
    return run.operators == ["sin"]


def integer_arithmetic(captured: Captured) -> bool:
    run = captured(lambda x: round(len(x), -1))
    return [run(_ones(size)) for size in (12, 27)] == [10, 30]


def chunked_loops(captured: Captured) -> bool:
    run = captured(lambda x: sum([x[start].sin() for start in range(0, len(x), 8)]))
    totals = [round(run(_ones(size)).item()) for size in (9, 10, 11, 16, 17)]
    return totals == [2, 2, 2, 2, 3] and run.operators.count("sin") == 2 + 2 + 3


def long_loops(captured: Captured) -> bool:
    def turning(x: Tensor) -> Tensor:
        for _ in range(20):
            x = x.neg()
        return x

    with mock.patch.multiple("ortmodule.private.dynamo.loops", MOST_TURNS=0, MOST_OPERATIONS=0):
        return _ends_graph(captured(turning), "a loop is too long", _ones())


def written_products(captured: Captured) -> bool:
    run, table = captured(lambda x, table: torch.mm(x, x, out=table[:, :2])), torch.zeros(2, 3)
    run(torch.ones(2, 2), table)
    return "copy_" in run.operators and table.tolist() == [[2, 2, 0]] * 2


def numpy_scalars(captured: Captured) -> bool:
    return captured(lambda x: x.sum() * np.exp(0.5))(_ones()).dtype == torch.float32


_SHARED = [1]


def changed_names(captured: Captured) -> bool:
    class Base(nn.Module):
        gain = -1

        def forward(self, x: Tensor) -> Any:
            return abs(self.gain)

    class Derived(Base):
        pass

    run, module = captured(lambda module, x: module(x)), Derived()
    found = [run(module, _ones())]
    Derived.gain = -2
    found.append(run(module, _ones()))
    try:
        globals()["abs"] = int
        found.append(run(module, _ones()))
    finally:
        del globals()["abs"]
    Base.forward = lambda self, x: 3  # type: ignore[method-assign]
    found.append(run(module, _ones()))
    run, settings = captured(lambda x, own, module: (_SHARED[0], own[0], hasattr(module, "a"))), ModuleType("settings")
    found += [run(_ones(), _SHARED, settings), run(_ones(), [2], settings)]
    vars(settings)["a"] = 1
    return [*found, run(_ones(), [2], settings)] == [1, 2, -2, 3, (1, 1, False), (1, 2, False), (1, 2, True)]


def containers(captured: Captured) -> bool:
    table, recent = collections.OrderedDict(a=1, b=2), collections.deque([1], maxlen=1)
    moves = _ends_graph(captured(lambda x: table.move_to_end("a")), "an OrderedDict", _ones())
    calls: list[None] = []

    def first_key() -> str:
        calls.append(None)  # must not be lost, though it is deferred
        return next(iter(table))

    first = captured(lambda x: first_key())
    before = first(_ones())
    table.move_to_end(before)
    plain: dict[str, int] = {}
    absent = captured(lambda x: collections.abc.Mapping.get(plain, "key"))
    absent(_ones())
    plain["key"] = 1
    return (
        moves
        and absent(_ones()) == 1
        and first(_ones()) != before
        and len(calls) == 2
        and _ends_graph(captured(lambda x: recent.append(2)), "forward uses a deque", _ones())
    )


def closures(captured: Captured) -> bool:
    found: list[int] = []

    class Collector:
        def add(self) -> None:
            found.append(1)

    captured(lambda x: Collector().add())(_ones())
    return found == [1]


def python_random(captured: Captured) -> bool:
    """The functions are never run, so that the global generator stays as it is."""
    own = random.Random(0)
    runs = [captured(lambda x: x.sin() * random.random()), captured(lambda x: x.sin() * own.random())]
    for run in runs:
        run.trace_only(_ones())
    return all(run.operators == ["sin"] for run in runs)


def shared_generators(captured: Captured) -> bool:
    return (
        type(captured(lambda x: x.sin()).while_compiling(lambda: torch.random.default_generator)) is not torch.Generator
    )


def inner_gradients(captured: Captured) -> bool:
    run = captured(lambda x: torch.autograd.grad(x.sin().sum(), x))
    run(_ones())
    return "sin" in run.operators


def split_functions(captured: Captured) -> bool:
    def loop(x: Tensor) -> Tensor:
        x.nonzero()
        for _ in range(2):
            x = x.nonzero().sub(1)
        return x

    run = captured(loop)
    return run(_ones(1)).tolist() == [[-1, -1]] and "sub" in run.operators


def known_breaks(captured: Captured) -> bool:
    traces: list[None] = []
    count = torch.compiler.assume_constant_result(lambda: traces.append(None))

    def inner(x: Tensor) -> Tensor:
        count()
        return x.nonzero()

    def middle(x: Tensor) -> Tensor:
        return inner(x)

    captured(lambda x: middle(x))(_ones())
    return len(traces) == 3  # once from outside, and twice for its own graph


def quantization(captured: Captured) -> bool:
    from torch.ao.quantization.utils import is_per_tensor

    run = captured(lambda x: is_per_tensor(torch.per_tensor_affine) and x.sin())
    run(_ones())
    return run.operators == ["sin"] and not run.causes


def log_messages(captured: Captured) -> bool:
    logger, sent = logging.Logger("proof"), list[Any]()
    logger.addFilter(lambda record: sent.append(record) or False)  # type: ignore[func-returns-value]

    def inner() -> None:
        sent.append(None)  # deferred like a message, even on a torch whose loggers end the graph

    def outer(x: Tensor) -> None:
        inner()
        logger.warning("sent")

    captured(outer)(_ones())
    return len(sent) == 2


def parameter_lists(captured: Captured) -> bool:
    run = captured(lambda x, weights: torch.cat([x, *weights]))
    run(_ones(), nn.ParameterList([_ones()]))
    return "cat" in run.operators and not run.causes


def lstm_states(captured: Captured) -> bool:
    run = captured(lambda x, w: torch.lstm(x, [x, x], [w, w], False, 1, 0.0, False, False, False)[1].dim())
    return run(_ones().view(1, 2, 1).double(), _ones(4).view(4, 1).double()) == 3


def sequence_lengths(captured: Captured) -> bool:
    run = captured(lambda x, h, w: torch.rnn_tanh(x, h, [w, w], False, 1, 0.0, False, False, False))
    for length in (2, 3, 4):
        run(_ones(length).view(-1, 1, 1), _ones(1).view(1, 1, 1), _ones(1).view(1, 1))
    return run.operators.count("rnn_tanh") == 2


def first_sizes(captured: Captured) -> bool:
    run = captured(lambda x: x.sin())
    return [len(run(_ones(size))) for size in (2, 3)] == [2, 3] and run.operators == ["sin"]


def lazy_flags(captured: Captured) -> bool:
    def scaled(x: Tensor, options: Any) -> Tensor:
        if options.factor is None:
            options.factor = 2
        return x * options.factor

    run, options = captured(scaled), nn.Module()
    vars(options)["factor"] = None
    found = [run(_ones(1), options).item() for _ in range(2)]
    traces = len(run.operators)
    vars(options)["factor"] = 3
    return traces == 1 and [*found, run(_ones(1), options).item()] == [2, 2, 3]


class _Scale(nn.Module):
    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor, self.weight = factor, nn.Parameter(_ones(1) * factor + 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight * self.factor


def repeated_blocks(captured: Captured) -> bool:
    run, layers = captured(lambda layers, x: layers(x.neg())), nn.Sequential(*map(_Scale, (1, 1, 2)))
    second: Any = layers[1]
    second.weight.data += 3
    found = [run(layers, _ones())[0].item()]
    examples = {id(node.meta.get("example_value")) for node in run.graph.nodes}
    is_copied = len(examples) < len(run.graph.nodes)
    second.factor = 3
    return is_copied and [*found, run(layers, _ones())[0].item()] == [-60, -180]


def memos(captured: Captured) -> bool:
    """The second time, each result is laid out as at first, in memory of its own or in that of its argument."""
    run = captured(lambda x: [x.t().sin()[1:] for _ in range(2)])
    for rows in (2, 4):  # which become symbolic
        run(_ones(3 * rows).view(rows, 3).detach())
    x, *found = (x for node in run.graph.nodes if isinstance(x := node.meta.get("example_value"), Tensor))
    layouts = [(each.stride(), each.storage_offset()) for each in found]
    storages = list(map(storage_of, [x, *found]))
    is_remembered = bool(vars(vars(x)["fake_mode"].shape_env).get("ortmodule_memo"))
    return is_remembered and layouts[:3] == layouts[3:] and list(map(storages.index, storages)) == [0, 0, 2, 2, 0, 5, 5]


def stored_frames(captured: Captured) -> bool:
    shelf: list[Any] = []
    table = {"factor": 2}

    def traces(result: int) -> int:
        run = captured(lambda x: x * table["factor"], shelf=shelf)
        return -1 if run(_ones(1)).item() != result else len(run.operators)

    counts = [traces(2), traces(2)]
    table["factor"] = 3
    counts.append(traces(3))
    unportable: list[Any] = []
    layer = nn.Identity()  # older Dynamos trace the `id` of little else
    (run := captured(lambda x: x * (id(layer) not in table), shelf=unportable))(_ones(1))
    return counts == [1, 0, 1] and bool(run.causes or not unportable)


def cuda_autocast(captured: Captured) -> bool:
    """The CPU stands in, so that no GPU is woken."""
    run, x = captured(lambda x: nn.functional.interpolate(x, 2).dtype), _ones(1).view(1, 1, 1).bfloat16()
    with mock.patch.object(autocast, "DEVICES", {"cpu"}), torch.autocast("cpu", torch.bfloat16):
        return bool(run(x) == torch.float32)


def scans(captured: Captured) -> bool:
    def both(x: Tensor) -> Any:
        maps = _associative_scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (x, x), 0)
        return maps, _associative_scan(torch.sub, x, 0, combine_mode="pointwise")

    (run := captured(both)).trace_only(_ones())
    is_opened = "sub" in run.operators and "associative_scan" not in run.operators
    return is_opened and "affine_scan.default" in run.operators and not run.causes


def fewer_guards(captured: Captured) -> bool:
    run = captured(lambda module, x: module(x))
    run(nn.Tanh(), _ones())
    return "tanh" in run.operators and not any(word in run.guards for word in ("_with_kwargs", "saved_tensors_hooks"))


def release(captured: Captured) -> bool:
    def shared(x: Tensor) -> Tensor:
        return x.sin().nonzero()

    shared.__code__ = shared.__code__.replace()  # with no entries from before
    run = captured(lambda x: shared(x))
    run(_ones())
    run.close()
    return not any(entry.code for entry in _cache_entries(shared.__code__))
