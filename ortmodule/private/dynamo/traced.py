"""Dynamo's graph as the rest of a session needs it. One that was stored is only rebuilt if it has to run."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from ortmodule.fallback import is_ours, is_users
from ortmodule.private import internals
from ortmodule.private.dtensor import DTensor
from ortmodule.private.dynamo import pickling
from ortmodule.private.dynamo.portraits import Unportable
from ortmodule.private.work import elements

HAS_TAIL = "ortmodule_has_tail"  # in the `meta` of a graph whose end was taken off

_TORCHS_OWN = re.compile(
    r"(torch|_?operator|math|builtins)\b(?!:ops\.(?!aten|prims|higher_order|ortmodule\.(mark_result|affine_scan)))"
)


@dataclass
class Traced:
    place: str  # the user's first line in it
    argument_bytes: list[int]  # at the sizes of the call that was traced
    argument_strides: str
    total_bytes: int  # of all its tensors
    graph: Any  # the module, or its description

    @classmethod
    def of(cls, module: fx.GraphModule) -> "Traced":
        arguments = module.graph.find_nodes(op="placeholder")
        strides = str([isinstance(x := node.meta.get("example_value"), Tensor) and x.stride() for node in arguments])
        total = sum(map(_bytes, module.graph.nodes))
        return cls(first_line_of(module), list(map(_bytes, arguments)), strides, total, module)

    @functools.cached_property
    def module(self) -> fx.GraphModule:
        return self.graph if isinstance(self.graph, fx.GraphModule) else _rebuild(*self.graph)

    def portable(self) -> list[Any]:
        """The fields, for another process."""
        return [self.place, self.argument_bytes, self.argument_strides, self.total_bytes, _describe(self.module)]


def first_line_of(module: fx.GraphModule) -> str:
    return next(filter(None, map(users_line_of, module.graph.nodes)), "")


def users_line_of(node: fx.Node) -> str:
    return _users_line_in(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=1024)
def _users_line_in(trace: str) -> str:
    frames = [frame for frame in re.findall(r'File "(.*?)", line (\d+)', trace) if not is_ours(frame[0])]
    return ":".join(next((frame for frame in reversed(frames) if is_users(frame[0])), frames[-1] if frames else ()))


def _bytes(node: fx.Node) -> int:
    examples = [x for x in internals.leaves(node.meta.get("example_value")) if isinstance(x, Tensor)]
    return sum(x.element_size() * elements(x.shape) for x in examples)


def _describe(module: Any) -> tuple[list[str], bytes, dict[str, Any]]:
    if not isinstance(module, fx.GraphModule) or "_checkpoint_context_fn" in module.meta:
        raise Unportable("the graph holds an object")
    nodes = list(module.graph.nodes)
    if HAS_TAIL in module.meta or any(type(node.meta.get("example_value")) is DTensor for node in nodes):
        raise Unportable("the graph is one rank's part, and no guard tells the rank")
    for target in {node.target for node in nodes if not isinstance(node.target, str)}:
        if not _TORCHS_OWN.match(pickling.path_of(target) or ""):
            raise Unportable(f"the graph calls {target}, which Dynamo has not looked into")
    names = dict.fromkeys(str(node.target) for node in nodes if node.op == "get_attr")
    parts = {name: _describe(getattr(module, name)) for name in names}
    calls = [(node.target, node.args, node.kwargs) for node in nodes]
    return [node.op for node in nodes], pickling.dumps(calls, nodes), parts


def _rebuild(kinds: list[str], calls: bytes, parts: dict[str, Any]) -> fx.GraphModule:
    graph, root = fx.Graph(), nn.Module()
    nodes = [graph.create_node(kind, print if kind == "call_function" else "node") for kind in kinds]
    for node, call in zip(nodes, pickling.loads(calls, nodes)):
        node.target, node.args, node.kwargs = call
    for name, part in parts.items():
        setattr(root, name, _rebuild(*part))
    return fx.GraphModule(root, graph)
