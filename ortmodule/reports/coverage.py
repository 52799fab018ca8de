"""How much of a model's matrix work runs in graphs, and where the rest is. All counts are of forward's work.

Inside a call, `private/audit.py` counts what runs in eager. Code outside the wrapper may use the weights too. Only
autograd knows of that, so its graph is searched in the first backward passes.
"""

import collections
import functools
import math
import re
import traceback
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ortmodule.fallback import users_line
from ortmodule.private import internals

STEPS = 3  # that are watched
LOW_SHARE = 0.5

_HEAVY = re.compile(r"(Addmm|Mm|Bmm|Baddbmm|Addmv|Mv|Linear|GroupedMm|Convolution|\w+Rnn\w*)Backward\d+")
_LIGHT = re.compile(r"(T|Transpose|Permute|View|UnsafeView|Reshape\w*|Expand|ToCopy|Clone|Slice|Select)Backward\d+")


class Coverage:
    def __init__(self, on_low_share: Callable[[], None]) -> None:
        self.inside = 0
        self.in_eager: collections.Counter[str] = collections.Counter()  # during calls, by the user's line
        self.missed: collections.Counter[str] = collections.Counter()  # in the last watched step, by weight
        self.missed_at = ""  # the line that called backward
        self.plans: list[Any] = []
        self.joins_another = False  # the graph of an outer wrapper or function has the weights
        # The autograd nodes that each recent call made, while steps are watched.
        self.calls: collections.deque[range] | None = collections.deque(maxlen=4096)
        self._samples: dict[Any, Mapping[str, int]] = {}
        self._on_low_share = weakref.WeakMethod(on_low_share)
        self._names: dict[int, str] = {}
        self._hooks: list[Any] = []
        self._arrivals: collections.Counter[int] = collections.Counter()
        self._step, self._backward, self._before_step, self._in_step = 0, -1, 0, 0
        weakref.finalize(self, _remove, self._hooks).atexit = False

    def count_call(self, entry: Any, audited: Mapping[str, int] | None) -> None:
        """Only calls that compile are audited. The others are taken to be like the last of those."""
        if audited is not None:
            self._samples[entry] = audited
        if sample := self._samples.get(entry):
            self.in_eager.update(sample)

    def losses(self) -> dict[str, float]:
        """The work outside graphs for each line and weight, and inside them under the empty name, as shares."""
        in_calls = self.inside + self.in_eager.total()
        in_step = self._in_step + self.missed.total()
        if not in_calls and (self.joins_another or not in_step):
            return {}
        called = self._in_step / in_step if self.missed else 1.0
        found = {name: work / in_step for name, work in self.missed.items()}
        return found | {
            place: called * work / (in_calls or 1) for place, work in {**self.in_eager, "": self.inside}.items()
        }

    def watch(self, module: nn.Module) -> None:
        if self.calls is None:
            return
        _remove(self._hooks)
        hook = functools.partial(_on_gradient, weakref.ref(self))
        for name, x in nn.Module.named_parameters(module):
            if not nn.parameter.is_lazy(x) and x.requires_grad and x.is_leaf and x.dim() > 1:
                self._names[id(x)] = name
                self._hooks.append(x.register_post_accumulate_grad_hook(hook))

    def on_gradient(self, weight: Tensor) -> None:
        self._arrivals[id(weight)] += 1
        if self._arrivals[id(weight)] > self._step:
            self._step += 1
            total = self.inside + self.in_eager.total()
            self._before_step, self._in_step = total, total - self._before_step
            self.missed = collections.Counter()
            if self._step == STEPS:
                internals.after_backward(self._judge)
        # A reentrant checkpoint has a backward pass of its own.
        if (backward := internals.backward_id()) != self._backward and (caller := internals.backward_caller()):
            self._backward, self.missed_at = backward, users_line(traceback.extract_stack(caller))
            # A replay for second derivatives leaves torch's own nodes, which are not the user's.
            for node in () if any(plan.is_replayed for plan in self.plans) else internals.backward_nodes(caller):
                self._count(node)

    def _count(self, node: Any) -> None:
        is_ours = internals.is_our_node(node)
        if not (internals.is_custom_node(node) or _HEAVY.fullmatch(node.name())):
            return
        for weight in (x for x in map(_leaf_behind, node.next_functions) if id(x) in self._names):
            if is_ours:
                self.joins_another = not self.inside
            elif not any(internals.node_number(node) in call for call in self.calls or ()):
                shape = internals.result_shape(node)
                columns = shape[1] if node.name().startswith("Convolution") else shape[-1] if len(shape) > 1 else 1
                self.missed[self._names[id(weight)]] += weight.numel() * math.prod(shape) // max(columns, 1)

    def _judge(self) -> None:
        _remove(self._hooks)
        self.calls = None
        if self.losses().get("", 1.0) < LOW_SHARE and (tell := self._on_low_share()):
            tell()


def _on_gradient(coverage: weakref.ref[Coverage], weight: Tensor) -> None:
    if found := coverage():
        found.on_gradient(weight)


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


def _leaf_behind(edge: tuple[Any, int]) -> Any:
    node = edge[0]
    while node is not None and _LIGHT.fullmatch(node.name()):
        node = node.next_functions[0][0]
    return getattr(node, "variable", None)
