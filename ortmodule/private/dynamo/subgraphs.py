"""The checkpoints in Dynamo's graph."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from ortmodule.private.fakes import HigherOrderOperator


def is_checkpoint(node: fx.Node) -> bool:
    return str(node.target) == "tag_activation_checkpoint"


def only_calls(nodes: Iterable[fx.Node], attributes: Mapping[str, Any]) -> bool:
    """Whether they are operators, or checkpoints of such, so that they compute the same on any inputs."""

    def is_plain(node: fx.Node) -> bool:
        if node.op == "get_attr":
            body = attributes.get(str(node.target))
            return isinstance(body, fx.GraphModule) and only_calls(body.graph.nodes, dict(body.named_children()))
        return node.op != "call_module" and (is_checkpoint(node) or not isinstance(node.target, HigherOrderOperator))

    return all(map(is_plain, nodes))


def with_real_checkpoints(module: fx.GraphModule) -> fx.GraphModule:
    """With eager's checkpoints, for a fallback to run.

    Dynamo's are marks for a compiler. Run as they are, they recompute nothing in torch 2.11, and in later versions they
    recompute without restoring the random generators.
    """
    if not any(map(is_checkpoint, module.graph.nodes)):
        return module
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in filter(is_checkpoint, graph.nodes):
        node.target = _checkpoint
    copy = fx.GraphModule(module, graph)
    copy.meta = module.meta
    for name, body in copy.named_children():
        if isinstance(body, fx.GraphModule):
            setattr(copy, name, with_real_checkpoints(body))
    return copy


def _checkpoint(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    options.update(use_reentrant=False, context_fn=body.meta.get("_checkpoint_context_fn", noop_context_fn))
    return checkpoint(body.forward, *args, **options)
