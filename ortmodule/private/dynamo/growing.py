"""A list that is only added to, as a record of losses is. Dynamo would guard its length, and compile at each step.

So its `append` is called after the graph, as a logger is. If the list turns out to be read too, the trace starts again.
"""

import functools
import types
from typing import Any

from ortmodule.private.names import optional, private

install_guard = private("torch._dynamo.guards.install_guard")
GuardBuilder = private("torch._dynamo.guards.GuardBuilder")
AttrSource = private("torch._dynamo.source.AttrSource")
Lazy = private("torch._dynamo.variables.LazyVariableTracker")
RestartAnalysis = private("torch._dynamo.exc.RestartAnalysis")
Deferred = optional("torch._dynamo.variables.misc.DebuggingVariable")


def load_append(tx: Any, owner: Any, name: str) -> Any:
    is_unread = name == "append" and type(owner) is Lazy and not owner.is_realized()
    if is_unread and _can_defer(tx, items := owner.peek_value()):
        install_guard(owner.source.make_guard(GuardBuilder.TYPE_MATCH))
        _keep_apart(tx, owner.source, is_deferred=True)
        return Deferred(items.append, source=AttrSource(owner.source, name))
    return None


def wrap(builder: Any, value: Any) -> Any:
    """For each value that a trace reads. `append` itself is one after a graph break in its argument."""
    tx, source = builder.tx, builder.source
    if id(value) in _ids(tx.output):
        _ids(tx.speculation_log).add(id(value))
        raise RestartAnalysis(restart_reason="a list is read after it has been added to")
    if type(value) is types.BuiltinMethodType and value.__name__ == "append" and _can_defer(tx, value.__self__):
        install_guard(AttrSource(source, "__self__").make_guard(GuardBuilder.TYPE_MATCH))
        install_guard(AttrSource(source, "__name__").make_guard(GuardBuilder.CONSTANT_MATCH))
        _keep_apart(tx, AttrSource(source, "__self__"), is_deferred=True)
        return Deferred(value, source=source)
    if type(value) is list:
        _keep_apart(tx, source, is_deferred=False)
    return None


def _keep_apart(tx: Any, source: Any, is_deferred: bool) -> None:
    """In a later call, a list that is read must not be one whose `append` comes late."""
    sources = vars(tx.output).setdefault("ortmodule_list_sources", {True: [], False: []})
    sources[is_deferred].append(source)
    for other in sources[not is_deferred]:
        check = [f"{source.name} is not {other.name}"]
        install_guard(source.make_guard(functools.partial(_guard_by, check)))


def _guard_by(check: list[str], builder: Any, guard: Any) -> None:
    builder.add_python_lambda_leaf_guard_to_root(check, check)


def _can_defer(tx: Any, items: Any) -> bool:
    output = tx.output
    if Deferred is None or type(items) is not list or output.current_tracer.parent is not None:
        return False
    if items in output.side_effects or id(items) in _ids(tx.speculation_log):
        return False
    _ids(output).add(id(items))
    return True


def _ids(owner: Any) -> set[int]:
    """Of the lists that one trace has deferred; or, on the log that outlives a restart, of those that are read."""
    return vars(owner).setdefault("ortmodule_lists", set())
