"""A traced frame as bytes, from which another process can run it without tracing.

Torch's own serialisation drops each guard on a function, class or module, and would miss a patch or an edit. Here every
guard is a witness, whose answer is stored as a portrait. If the new process gives the same answers, Dynamo's guards are
built again on its own objects. Whatever cannot be checked so is `Unportable`, and is traced again.
"""

import dataclasses
import functools
import hashlib
import itertools
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ortmodule.fallback import is_users
from ortmodule.private.dtensor import DTensor, spec_of
from ortmodule.private.dynamo import pickling
from ortmodule.private.dynamo.corrections import corrects, notes_of
from ortmodule.private.dynamo.lazy_flags import none_or
from ortmodule.private.dynamo.portraits import Portraits, Unportable, is_value
from ortmodule.private.dynamo.python_corrections import guard_order
from ortmodule.private.dynamo.witnesses import OF_THE_PROCESS, Scope, Witness, helpers, witness_of
from ortmodule.private.names import optional, private

_FEATURE = "stored_frames"
Guard, GuardsSet = (private(f"torch._guards.{name}", _FEATURE) for name in ("Guard", "GuardsSet"))
GuardBuilder = private("torch._dynamo.guards.GuardBuilder", _FEATURE)
CheckFunctionManager = private("torch._dynamo.guards.CheckFunctionManager", _FEATURE)
SIZE_FUNCTIONS = private("torch._dynamo.guards.SYMPY_INTERP", _FEATURE)
GuardsState = private("torch._dynamo.output_graph.OutputGraphGuardsState", _FEATURE)
OutputGraphCommon = private("torch._dynamo.output_graph.OutputGraphCommon", _FEATURE)
GlobalState = private("torch._C._dynamo.guards.GlobalStateGuard")
count_function_modes = private("torch._C._len_torch_function_stack", _FEATURE)

_GRAPH = "__compiled_fn"
_numbers = itertools.count()


@corrects(_FEATURE, "variables.TorchInGraphFunctionVariable.call_function")
@corrects(_FEATURE, "variables.functions.SkipFunctionVariable.call_function")
def _fold(original: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo takes what such as `get_rank()` give for constants of the process, and does not guard them."""
    nodes = len(tx.output.graph.nodes)
    result = original(function, tx, args, kwargs)
    if nodes == len(tx.output.graph.nodes) and result.is_python_constant() and result.as_python_constant() is not None:
        if not kwargs and all(x.is_python_constant() for x in args):
            notes_of(tx.output).constants.append((function.value, [x.as_python_constant() for x in args]))
        elif "distributed" in str(getattr(function.value, "__module__", "")):
            notes_of(tx.output).unguarded.append("it asks about a process group")
    return result


@corrects(_FEATURE, "variables.BuiltinVariable.call_function")
def _identify(original: Any, builtin: Any, tx: Any, *args: Any) -> Any:
    result = original(builtin, tx, *args)
    if builtin.fn in (id, hash) and type(number := getattr(result, "value", None)) is int and abs(number) > 1 << 20:
        notes_of(tx.output).addresses.add(number)
    return result


@corrects(_FEATURE, "variables.functions.invoke_and_store_as_constant")
def _assume_constant(original: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    notes_of(tx.output).unguarded.append("it assumes that a result is constant")
    return original(tx, *args, **kwargs)


@corrects(_FEATURE, "convert_frame.get_and_maybe_log_recompilation_reasons")
def _no_reasons(*_: Any, **__: Any) -> list[str]:
    """Dynamo would fail on code that it has not made. changes.py gives the user the reason."""
    return []


def process_state() -> str:
    """Gradient mode, autocast, default dtype, precision flags and threads, as JSON."""
    return GlobalState().__getstate__()


def key_of(frame: Any) -> Any:
    """Frames with different keys never share a trace. Different models have the same code in front of them."""
    given = [each for x in frame.f_locals.values() for each in (x if type(x) is tuple else [x])]
    owners = (each.__self__ if type(each) is types.MethodType else each for each in given)
    modules: list[Any] = [x for x in owners if issubclass(type(x), nn.Module) and "_modules" in vars(x)]
    weights = [x for module in modules for x in nn.Module.parameters(module) if not nn.parameter.is_lazy(x)]
    shapes = [type(x).__name__ for x in modules], [(x.dtype, x.shape, x.requires_grad) for x in weights]
    places = {str(spec_of(x).mesh.get_coordinate()) for x in weights if type(x) is DTensor}  # so ranks trace at once
    return Portraits(()).of(frame.f_code), shapes, sorted(places), process_state(), count_function_modes()


class _Evidence(NamedTuple):
    """What a trace has relied on."""

    witnesses: list[Witness]  # those on a global that is found through the others come last
    first_late: int
    conditions: list[str]  # on sizes
    constants: list[tuple[Callable[..., Any], list[Any]]]
    files: list[str]  # with code that no witness shows
    names: list[str]  # all that the code could look up in a class or a module

    def answers(self, scope: Scope, portraits: Portraits, before_late: Callable[[], None]) -> Iterator[str]:
        for index, witness in enumerate(self.witnesses):
            if index == self.first_late:
                before_late()
            yield _portrait_of(witness, scope, portraits)
        if self.first_late == len(self.witnesses):
            before_late()
        yield from (repr(portraits.members(each)) for each in (torch, torch.nn.functional))  # what the graph calls
        yield from (portraits.of(each) for each in (torch.Tensor, [f(*arguments) for f, arguments in self.constants]))
        yield from (repr(eval(condition, SIZE_FUNCTIONS | scope.names)) for condition in self.conditions)


def _portrait_of(witness: Witness, scope: Scope, portraits: Portraits) -> str:
    answer = witness.ask(scope)
    if type(answer) is list and witness.kind != "EQUALS_MATCH":  # keys. A registry may have hundreds of classes.
        answer = [f"{x.__module__}.{x.__qualname__}" if isinstance(x, type) else x for x in answer]
    elif witness.kind.endswith("_MATCH") and not is_value(answer):
        return f"{portraits.of(answer)}@{portraits.place_of(answer)}"  # the place tells whether two are one
    return portraits.of(answer)


def _digest_of(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


class Reliance:
    """What a trace relies on, from Dynamo's `output`, which Dynamo empties once it has built the guards."""

    def __init__(self, output: Any) -> None:
        kinds = [(guard, guard.create_fn_name()) for guard in output.guards]
        self.witnesses = [witness_of(guard, output) for guard, kind in kinds if kind not in OF_THE_PROCESS]
        self.of_the_process = [(guard.originating_source, kind) for guard, kind in kinds if kind in OF_THE_PROCESS]
        self.conditions = [text for guard, kind in kinds if kind == "SHAPE_ENV" for text in guard.code_list or ()]
        self.ordered, self.imports = list(output.guard_on_key_order), dict(output.import_sources)
        self.installed, self.traced = sorted(output.installed_globals), set(output.traced_code)
        self.targets = {node.target for node in output.graph.nodes if node.op.startswith("call")}
        self.constants = list({repr(each): each for each in notes_of(output).constants}.values())
        has_mode = output.aotautograd_guards or output.torch_function_mode_stack or output.current_device
        self.doubts = notes_of(output).unguarded + ["it runs under a mode"] * bool(has_mode)
        self.addresses = notes_of(output).addresses
        if self.addresses and _mentions(
            repr([(node.args, node.kwargs) for node in output.graph.nodes]), self.addresses
        ):
            self.doubts.append("it computes with an address")

    def names(self) -> list[str]:
        """All that the code could look up in a class or a module."""
        codes = [*self.traced, *(x.__code__ for x in self.targets if isinstance(x, types.FunctionType))]
        found = [name for code in codes for name in (*code.co_names, *code.co_consts)]
        found += [*self.targets, *(witness.options.get("attr") for witness in self.witnesses)]
        return sorted({name for name in found if type(name) is str and name.isidentifier()})


def dump(frame: Any, code: types.CodeType, trace: Reliance) -> bytes:
    """`code` is what Dynamo runs in the frame's place."""
    installed = trace.installed
    if trace.doubts or any(name in condition for condition in trace.conditions for name in installed):
        raise Unportable([*trace.doubts, "a size is read from an unnamed scope"][0])
    paths = {name: _path_to(name, frame.f_globals[name], frame) for name in installed}
    late = [name for name, path in paths.items() if path is None]
    parts: tuple[list[Witness], list[Witness]] = [], []
    for witness in trace.witnesses:
        text = witness.source.name + getattr(witness.options.get("source_b"), "name", "")
        parts[any(name in text for name in late)].append(witness)
    evidence = _Evidence([*parts[0], *parts[1]], len(parts[0]), trace.conditions, trace.constants, [], trace.names())
    portraits, found = Portraits(set(evidence.names)), dict[str, Any]()

    def locate() -> None:
        for name in late:
            is_weak = isinstance(x := frame.f_globals[name], weakref.ref)
            found[name] = portraits.place_of(x() if is_weak else x), is_weak, len(portraits.seen)

    answers = list(evidence.answers(Scope(frame.f_locals, frame.f_globals), portraits, locate))
    shown = set(_with_inner([frame.f_code, *(x for x in portraits.seen if isinstance(x, types.CodeType))]))
    evidence.files.extend(sorted({each.co_filename for each in trace.traced - shown if is_users(each.co_filename)}))
    try:
        digests = list(map(_digest_of, evidence.files))
    except OSError as error:
        raise Unportable(f"it runs code without a file: {error}") from None
    literals = (
        [each.co_consts for each in _with_inner([code])],
        [(w.source.name, w.options.get("key")) for w in trace.witnesses],
    )
    if trace.addresses and _mentions(repr(literals), trace.addresses):
        raise Unportable("it keeps an address, or looks one up")
    rest = trace.imports, paths, found, trace.of_the_process, trace.ordered, code
    return pickling.dumps((len(installed), pickling.dumps((tuple(evidence), answers, digests, *rest), installed)))


def _mentions(text: str, numbers: set[int]) -> bool:
    text = re.sub(r"___\w+", "", text)  # Dynamo names its globals after addresses too
    return any(f"{number}" in text or f"{number:x}" in text for number in numbers)


def _with_inner(codes: Iterable[types.CodeType]) -> Iterator[types.CodeType]:
    for code in codes:
        yield code
        yield from _with_inner(each for each in code.co_consts if isinstance(each, types.CodeType))


def _path_to(name: str, x: Any, frame: Any) -> tuple[str, str] | None:
    """How to find a global that Dynamo has added. None for one that is found among the witnesses' answers."""
    if name.startswith(_GRAPH) or x is frame.f_builtins or x is frame.f_globals:
        return "graph" if name.startswith(_GRAPH) else "f_builtins" if x is frame.f_builtins else "f_globals", ""
    if type(x) is dict and getattr(sys.modules.get(module := x.get("__name__", "")), "__dict__", None) is x:
        return "scope", f"{module}:"
    return ("object", path) if (path := pickling.path_of(x)) else None


class Restored(NamedTuple):
    code: types.CodeType
    guards: Any  # Dynamo's manager of them
    witnesses: list[Witness]
    conditions: list[str]
    added: list[str]  # to the frame's globals


def holds(data: bytes, frame: Any) -> bool:
    return _check(data, frame) is not None


def load(data: bytes, frame: Any, load_graph: Callable[[], Any]) -> Restored | None:
    """None if the trace does not hold here. `load_graph` gives the function that runs its graph, or None."""
    if (trace := _check(data, frame)) is None:
        return None
    frame.f_globals.update(trace.added)
    guards = _build_guards(frame, trace.evidence, trace.plain, trace.ordered)
    if not guards.guard_manager.check(frame.f_locals) or (run := load_graph()) is None:
        return None
    frame.f_globals.update({name: torch.compiler.disable(run) for name in trace.graph_names})
    return Restored(trace.code, guards, trace.evidence.witnesses, trace.evidence.conditions, trace.installed)


class _Checked(NamedTuple):
    code: types.CodeType
    evidence: _Evidence
    added: dict[str, Any]  # the globals that the code needs
    installed: list[str]  # those that are ours to remove
    graph_names: list[str]  # those that stand for the graph
    plain: list[tuple[Any, str]]  # the guards without a witness
    ordered: list[Any]  # the dictionaries whose order matters


def _check(data: bytes, frame: Any) -> _Checked | None:
    """The parts of a trace, if each witness gives its old answer."""
    count, data = pickling.loads(data)
    installed = [f"___ortmodule_{next(_numbers)}" for _ in range(count)]
    fields, answers, digests, imports, paths, found, plain, ordered, code = pickling.loads(data, installed)
    evidence, added = _Evidence(*fields), {alias: optional(f"{module}:") for alias, module in imports.items()}
    for name, (how, path) in ((name, way) for name, way in paths.items() if way):
        added[name] = (
            getattr(frame, how, None) if not path else optional(path) if how == "object" else vars(optional(path))
        )
    everywhere, portraits = frame.f_globals | added, Portraits(set(evidence.names))

    def locate() -> None:
        for name, (place, is_weak, among) in found.items():
            if among != len(portraits.seen):
                raise Unportable("other objects were met")
            added[name] = everywhere[name] = weakref.ref(portraits.seen[place]) if is_weak else portraits.seen[place]

    asked = evidence.answers(Scope(frame.f_locals, everywhere), portraits, locate)
    if any(a != b for a, b in zip(asked, answers, strict=True)) or list(map(_digest_of, evidence.files)) != digests:
        return None
    graph_names = [name for name, way in paths.items() if way == ("graph", "")]
    return _Checked(code, evidence, added, installed, graph_names, plain, ordered)


def _build_guards(frame: Any, evidence: _Evidence, plain: list[tuple[Any, str]], ordered: list[Any]) -> Any:
    def on_sizes(builder: Any, guard: Any) -> None:
        if conditions := evidence.conditions:
            builder.add_python_lambda_leaf_guard_to_root(conditions, conditions, SIZE_FUNCTIONS | helpers())

    ours: dict[str, Any] = {"SHAPE_ENV": on_sizes, "guard_order": guard_order, "none_or": none_or}
    guards, layouts = GuardsSet(), {}
    for source, kind, options in [*evidence.witnesses, *((source, kind, {}) for source, kind in plain)]:
        if kind == "TENSOR_MATCH":
            layouts[source], options = {"size": options["sizes"], "stride": options["strides"]}, {}
        create = ours.get(kind) or getattr(GuardBuilder, kind)
        guards.inner.add(Guard(source, functools.partial(create, **options) if options else create))
    known = {
        "local_scope": frame.f_locals,
        "global_scope": frame.f_globals,
        "torch_function_mode_stack": [],
        "guard_on_key_order": set(ordered),
        "input_source_to_sizes_strides": layouts,
        "dual_level": -1,
        "functorch_layers": [],
        "global_state_guard": GlobalState(),
        "_guards": guards,
        "_aotautograd_guards": [],
        "skip_guards_check": True,  # which would log to a compilation that there is not
    }
    needed = [field.name for field in dataclasses.fields(GuardsState) if field.default is dataclasses.MISSING]
    return CheckFunctionManager(frame.f_code, OutputGraphCommon(GuardsState(**dict.fromkeys(needed) | known)))
