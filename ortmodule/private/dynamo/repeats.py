"""A module that is like one called before is not traced: the first call's nodes are copied, on the new one's weights.

Two calls are alike if their arguments are, if the first changed nothing outside itself, and if each guard on the first
module has the same answer on the second. Those guards are then installed for the second as well.
"""

import collections
import functools
import itertools
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ortmodule.fallback import is_users
from ortmodule.private import internals
from ortmodule.private.dynamo.corrections import BLOCKS, corrects, notes_of, variables
from ortmodule.private.dynamo.handlers import is_handled
from ortmodule.private.dynamo.portraits import is_value
from ortmodule.private.dynamo.states import Call, Unlike, example_of, kind_of, mutated_objects, other_traces
from ortmodule.private.dynamo.subgraphs import only_calls
from ortmodule.private.dynamo.witnesses import Scope, Source, fields_of, witness_of
from ortmodule.private.fakes import fake_like
from ortmodule.private.names import private
from ortmodule.private.saved_tensors import StandIn, saved_by, storage_of

_FEATURE = "repeated_blocks"
Guard = private("torch._guards.Guard", _FEATURE)
Builder = private("torch._dynamo.variables.builder.VariableBuilder", _FEATURE)
wrap_node = private("torch._dynamo.variables.builder.wrap_fx_proxy", _FEATURE)

_CHILD = re.compile(r"(\._modules\['\w+'|\[\d+)\]$")
_MOST_TRIES = 6  # earlier calls that one is compared with, since kinds of layer may take turns
_MADE_WHEN_READ = (types.MappingProxyType, types.MethodType)
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_numbers = itertools.count()


@corrects(_FEATURE, "variables.UnspecializedNNModuleVariable.call_function")
def _call_module(original: Any, module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    return _copy_or_trace(module, "call", tx, args, kwargs, lambda: original(module, tx, args, kwargs))


@corrects(_FEATURE, "variables.higher_order_ops.CheckpointHigherOrderVariable._call_function")
def _checkpoint_module(original: Any, checkpoint: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Nothing is copied inside a checkpoint, so one around a module is copied whole."""
    trace = functools.partial(original, checkpoint, tx, args, kwargs)
    if isinstance(module := args[0].realize(), variables.UnspecializedNNModuleVariable):
        return _copy_or_trace(module, "checkpoint", tx, args[1:], dict(kwargs), trace)
    return trace()


def _copy_or_trace(module: Any, way: str, tx: Any, args: Any, kwargs: Any, trace: Callable[[], Any]) -> Any:
    output, notes = tx.output, notes_of(tx.output)
    is_a_child = module.source and _CHILD.search(module.source.name)  # so any other way to it passes its container
    if not is_a_child or output.current_tracer is not output.root_tracer or "_initialize_hook" in vars(module.value):
        return trace()
    call, outer = Call(output, args, kwargs), notes.blocks
    known = vars(output).setdefault("ortmodule_templates", collections.defaultdict(list))
    kind = type(module.value), way, is_handled(tx)
    try:
        notes.blocks += (next(_numbers),) * module.source.name.rstrip("']")[-1].isdigit()
        for template in known[kind, call.arguments][: -_MOST_TRIES - 1 : -1]:
            if (result := template.copy_for(module.source, tx, call)) is not None:
                return result
        template = _Template(module.source, tx, call)
        result = trace()
        if template.finish(tx, result, after := Call(output, args, kwargs)):
            known[kind, after.arguments].append(template)
        return result
    finally:
        notes.blocks = outer


@corrects(_FEATURE, "symbolic_convert.InstructionTranslatorBase.push")
def _push(original: Any, tx: Any, variable: Any) -> None:
    if variable is not None and variable.source is not None:
        notes_of(tx.output).handled.append(variable.source)
    original(tx, variable)


class _Template:
    def __init__(self, root: Any, tx: Any, call: Call) -> None:
        self._root, self._call, self._output = root, call, tx.output
        self._line, self._depth = _callers_line(tx), len(notes_of(tx.output).blocks)
        self._last, self._first_function = _last_call(tx.output.graph), internals.count_autograd_nodes()
        self._first_handled = len(notes_of(tx.output).handled)
        self._traces = other_traces(tx.output)
        self._versions = internals.versions_of(list(map(example_of, call.nodes)))

    def finish(self, tx: Any, result: Any, after: Call) -> bool:
        """Whether it can be copied."""
        newest_first = (node for node in reversed(tx.output.graph.nodes) if node.op != "placeholder")
        self._nodes = list(itertools.takewhile(lambda node: node is not self._last, newest_first))[::-1]
        self._guard_count, self._handled = len(tx.output.guards), notes_of(tx.output).handled[self._first_handled :]
        inside = set(self._nodes)
        self._read = list(dict.fromkeys(x for node in self._nodes for x in node.all_input_nodes if x not in inside))
        self._result, self._state = Call(tx.output, [result], {}, is_result=True), after.state
        self._made = {node: example_of(node) for node in self._result.nodes if node in inside}
        tensors = [x for x in self._made.values() if isinstance(x, Tensor)]
        with tx.fake_mode:  # as they are now, since the caller may go on to change them in place
            self._examples = [(fake_like(x), x.requires_grad) for x in tensors]
        self._functions, given = [x.grad_fn for x in tensors], [example_of(node) for node in self._read]
        others = [x for node, x in zip(self._read, given) if node not in self._call.nodes]
        storages = {storage_of(x) for x in given if isinstance(x, Tensor)}
        return (
            after.follows_unchanged(self._call)
            and self._result.is_plain
            and self._traces == other_traces(tx.output)
            and self._versions == internals.versions_of(list(map(example_of, self._call.nodes)))
            and not any(internals.versions_of(others))
            and len(tensors) == len(self._made) == len(set(map(storage_of, tensors)) - storages)
            and not any(map(self._is_own_number, self._output.graph.find_nodes(op="placeholder")))
            and only_calls(self._nodes, self._output.nn_modules)
            and not any(self._root.name in source.name for source in after.sources)
        )

    def _is_own_number(self, node: fx.Node) -> bool:
        """One of the module's that has become symbolic. No guard on the module says what the trace made of it."""
        return isinstance(example_of(node), _NUMBERS) and _source_under(node, self._root) is not None

    @functools.cached_property
    def _guards(self) -> list[tuple[Any, Any]]:
        """On the module and on what it holds."""
        every = itertools.islice(self._output.guards, self._guard_count)
        return [(guard, witness_of(guard, self._output)) for guard in every if self._root.name in guard.name]

    @functools.cached_property
    def _outside(self) -> set[Any]:
        """What the call has handled beside the module. Through that, it may have reached one module in particular."""
        return {source for source in set(self._handled) if self._root.name not in source.name}

    @functools.cached_property
    def _saved(self) -> list[bool]:
        """For each input and then each result, whether eager saves it."""
        found = {storage_of(x) for _, x in saved_by(self._functions, since=self._first_function)}
        examples = [*map(example_of, self._read), *self._made.values()]
        return [isinstance(x, Tensor) and storage_of(x) in found for x in examples]

    def copy_for(self, root: Any, tx: Any, call: Call) -> Any:
        """The result of the call, or None if it has to be traced."""
        if call.state != self._state or any(root.name in source.name for source in call.sources):
            return None
        move = _Move(self._root, root)
        try:
            guards, saved = self._moved_guards(move), self._saved
        except Exception:  # such as an attribute that the other module lacks
            return None
        for guard, witness in guards:
            if witness.kind == "TENSOR_MATCH":
                Builder(tx, guard.originating_source)(move.scope[guard.originating_source]).realize()
            else:
                self._output.guards.add(guard, collect_debug_stack=False)
        self._output.guard_on_key_order |= {move(source) for source in self._output.guard_on_key_order}
        notes_of(self._output).handled += self._outside
        copies = dict(zip(self._call.nodes, call.nodes))
        for node in self._read:
            if source := _source_under(node, self._root):
                copies[node] = Builder(tx, move(source))(move.scope[move(source)]).as_proxy().node
                if kind_of(example_of(copies[node])) != kind_of(example_of(node)):
                    return None
        return self._result.rebuild(self._copy_nodes(tx, copies, saved) | call.variables_in_place_of(self._call))

    def _moved_guards(self, move: "_Move") -> list[tuple[Any, Any]]:
        output, found = self._output, []
        move.scope = scope = vars(output).setdefault("ortmodule_scope", Scope(output.local_scope, output.global_scope))
        if any(source.name in self._root.name for source in self._outside):
            raise Unlike
        for guard, witness in self._guards:
            options = {name: move(x) for name, x in witness.options.items()}
            moved = witness._replace(source=move(witness.source), options=options)
            if witness.kind == "DUPLICATE_INPUT" and moved.source.name == options["source_b"].name:
                continue
            if not _same(witness.ask(scope), moved.ask(scope)):
                raise Unlike
            create = functools.partial(guard.create_fn.func, **options) if "source_b" in options else guard.create_fn
            found.append((Guard(moved.source, create, user_stack=guard.user_stack), moved))
        pairs: dict[int, int] = {}
        singled_out = mutated_objects(output, scope) | {
            id(x) for each in self._outside for x in _with_items(scope[each])
        }
        for old, new in move.moved():
            a, b = scope[old], scope[new]
            if a is b and a in output.side_effects:
                if same := variables.builder.make_dupe_guard(new, output.side_effects[a].source):
                    found.append((Guard(new, same), witness._replace(kind="DUPLICATE_INPUT")))
            elif a is not b and _may_change(a):
                is_paired_twice = pairs.setdefault(id(b), id(a)) != id(a)
                if is_paired_twice or {id(a), id(b)} & singled_out:
                    raise Unlike
        return found

    def _copy_nodes(self, tx: Any, copies: dict[fx.Node, fx.Node], saved: Sequence[bool]) -> dict[fx.Node, Any]:
        """Nothing runs. The copies keep the first call's examples, but for the results, which get their own."""
        tracer, line, blocks = self._output.root_tracer, _callers_line(tx), notes_of(self._output).blocks
        for node in self._nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: copies.get(x, x))  # type: ignore[misc]
            copies[node] = copy = tracer.create_node(node.op, node.target, args, kwargs)
            copy.meta = node.meta | {BLOCKS: blocks + node.meta.get(BLOCKS, ())[self._depth :]}
            copy.meta["stack_trace"] = node.meta.get("stack_trace", "").replace(self._line, line)
        with tx.fake_mode, internals.without_saved_tensor_hooks():
            given = [example_of(copies.get(node, node)) for node in self._read]
            examples = StandIn.apply(self._examples, saved, *given) if self._made else ()
        made = {}
        for node, example in zip(self._made, examples):
            del copies[node].meta["example_value"]
            made[node] = wrap_node(tx, proxy := fx.Proxy(copies[node], tracer), example_value=example)
            self._output.side_effects._track_obj(
                proxy, made[node], mutation_type_cls=variables.base.AttributeMutationNew
            )
        return made


class _Move:
    """From a source under one root to the same under another."""

    scope: Scope

    def __init__(self, old: Any, new: Any) -> None:
        self._old, self._new, self._known = old.name, new, dict[Any, Any]()

    def __call__(self, source: Any) -> Any:
        if not isinstance(source, Source) or self._old not in source.name:
            return source
        if source not in self._known:
            is_root = source.name == self._old
            fields = {} if is_root else {name: self(x) for name, x in fields_of(source).items()}
            self._known[source] = self._new if is_root else type(source)(**fields)
        return self._known[source]

    def moved(self) -> Iterator[tuple[Any, Any]]:
        return iter(self._known.items())


def _may_change(x: Any) -> bool:
    return isinstance(x, list | set) or not (is_value(x) or isinstance(x, _MADE_WHEN_READ))


def _with_items(x: Any) -> list[Any]:
    return [x, *x] if isinstance(x, dict | list | tuple | set | frozenset) else [x]


def _source_under(node: fx.Node, root: Any) -> Any:
    source = getattr(node.meta.get("grapharg"), "source", None)
    return source if source is not None and root.name in source.name else None


def _same(a: Any, b: Any) -> bool:
    """Two modules' copies of a function have one code. Their closures and defaults have guards of their own."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(_same, a, b))
    return repr(a) == repr(b) if is_value(a) else type(a) is types.FunctionType and a.__code__ is b.__code__


def _last_call(graph: fx.Graph) -> fx.Node | None:
    return next((node for node in reversed(graph.nodes) if node.op != "placeholder"), None)


def _callers_line(tx: Any) -> str:
    """As it stands in a node's stack trace."""
    while tx.parent is not None and not is_users(tx.f_code.co_filename):
        tx = tx.parent
    return f'"{tx.f_code.co_filename}", line {tx.lineno},'
