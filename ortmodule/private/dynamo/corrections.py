"""Where Dynamo would trace something other than what eager does. Mostly the cure is to end the graph there.

Each correction names its proof in proofs.py, and what is given up on a torch where that fails. Those that
concern Python itself are in python_corrections.py.
"""

import collections
import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Protocol
from unittest import mock

import torch

from ortmodule.private import autocast, dtensor
from ortmodule.private.dynamo.handlers import is_handled, note_context
from ortmodule.private.dynamo.scans import as_affine_scan
from ortmodule.private.fakes import lstm_layer
from ortmodule.private.names import optional, private

CALL_SITE = "ortmodule_call_site"  # in an FX node's meta: the instruction that made it
BLOCKS = "ortmodule_blocks"  # there too: `Notes.blocks` at the time
MAX_OPERATIONS = 100_000  # in one graph; a transformer has about a hundred in each layer
QUANTIZATION = str(Path(torch.__file__).parent / "ao")
_SCANS = str(Path(torch.__file__).parent / "_higher_order_ops" / "associative_scan.py")

unimplemented = private("torch._dynamo.exc.unimplemented")
compile_context = private("torch._guards.CompileContext.try_get", "sequence_lengths")
variables = private("torch._dynamo.variables")


class Trace(Protocol):
    """What the corrections tell and ask of the front end, while it traces one frame."""

    loops: Any  # as in loops.py, or None where each must be unrolled
    dead_end: Any  # as in dead_ends.py, or None

    def before_call(self, site: Any, target: Any, arguments: Any) -> None: ...
    def before_inlining(self, line: int, code: types.CodeType) -> None: ...
    def before_break(self, reason: Any) -> None: ...
    def on_guards(self, manager: Any, output: Any) -> None: ...
    def symbolic_axes(self, x: torch.Tensor) -> Collection[int]: ...


@dataclass
class Notes:
    """What the corrections learn in one trace."""

    constants: list[tuple[Callable[..., Any], list[Any]]] = field(default_factory=list)  # calls that were folded
    unguarded: list[str] = field(default_factory=list)  # why no guard covers something that the trace has read
    addresses: set[int] = field(default_factory=set)  # what `id` and `hash` gave, which holds in this process alone
    handled: list[Any] = field(default_factory=list)  # the source of each value that has been on the stack
    rows: dict[int, Any] = field(default_factory=dict)  # the symbol for each number of rows among the arguments
    plain_tensors: set[Any] = field(default_factory=set)  # the sources of the tensors that are of no subclass
    lengths: dict[Any, int] = field(default_factory=dict)  # the most turns of each loop
    blocks: tuple[int, ...] = ()  # the calls of a container's modules that are in progress


def notes_of(output: Any) -> Notes:
    """`output` is Dynamo's record of a trace."""
    return vars(output).get("ortmodule_notes") or vars(output).setdefault("ortmodule_notes", Notes())


@dataclass
class Correction:
    cost: str  # if it does not work
    refuses: str | None  # the FX nodes that then keep their graph out of ONNX; None if no graph can be trusted
    patches: dict[str, Callable[..., Any]] = field(default_factory=dict)


NOTHING = "(?!)"
_ALL = "nothing is captured"
CORRECTIONS = {
    "capture": Correction(_ALL, None),
    "tensor_hooks": Correction("a graph that registers a hook is not captured", ".*(register_hook|trace_wrapped).*"),
    "custom_functions": Correction("a graph with an autograd.Function is not captured", "autograd_function_apply"),
    "checkpoints": Correction("a graph with a checkpoint is not captured", "tag_activation_checkpoint"),
    "integer_arithmetic": Correction("a graph that rounds a size is not captured", "_*round_*"),
    "numpy_scalars": Correction("a graph that computes with NumPy is not captured", "wrapped_.*|.*numpy.*"),
    "lstm_states": Correction("a graph with an LSTM is not captured", "lstm"),
    "changed_names": Correction(_ALL, None),
    "containers": Correction(_ALL, None),
    "closures": Correction(_ALL, None),
    "python_random": Correction(_ALL, None),
    "shared_generators": Correction("compiling rewinds the random generators under other threads", NOTHING),
    "inner_gradients": Correction("a function that calls autograd.grad is not captured", NOTHING),
    "split_functions": Correction("a loop after a graph break is not captured", NOTHING),
    "chunked_loops": Correction("a loop over chunks is compiled again for each length", NOTHING),
    "long_loops": Correction("a loop is unrolled however long it is, and for each length", NOTHING),
    "written_products": Correction("a product that is written into a slice ends the graph", NOTHING),
    "known_breaks": Correction("a model with a graph break takes longer to compile", NOTHING),
    "quantization": Correction("quantisation-aware training is not captured", NOTHING),
    "log_messages": Correction("log messages from inside a graph may be lost", NOTHING),
    "parameter_lists": Correction("a function that unpacks a ParameterList is not captured", NOTHING),
    "sequence_lengths": Correction("a recurrent layer is compiled again for each length", NOTHING),
    "cuda_autocast": Correction("under CUDA's autocast, interpolation and recurrent layers end the graph", NOTHING),
    "scans": Correction("a graph with an associative scan on a GPU is not captured", NOTHING),
    "first_sizes": Correction("a model is compiled again when its sizes first change", NOTHING),
    "lazy_flags": Correction("a model that sets a flag in its first call is traced twice", NOTHING),
    "repeated_blocks": Correction("each of a model's layers is traced on its own", NOTHING),
    "memos": Correction("a trace takes longer", NOTHING),
    "stored_frames": Correction("each process traces the model again", NOTHING),
    "fewer_guards": Correction("each call takes a few microseconds longer", NOTHING),
    "release": Correction("the guards of a deleted wrapper stay in memory", NOTHING),
}

_trace: Any = None  # the one in progress, under Dynamo's compile lock


def current_trace() -> Trace:
    return _trace


def corrects(name: str, method: str, only_if: object = True, inside: str = "torch._dynamo") -> Callable[[Any], Any]:
    """The function is called in place of Dynamo's `method`, with that as its first argument."""

    def register(function: Any) -> Any:
        if only_if:
            private(path := f"{inside}.{method}", name)
            CORRECTIONS[name].patches[path] = function
        return function

    return register


@contextlib.contextmanager
def corrected_dynamo(names: Iterable[str], trace: Trace) -> Iterator[None]:
    """To be held with Dynamo's compile lock, so that no other compilation sees the change."""
    global _trace
    with contextlib.ExitStack() as stack, dtensor.keeping_masks():
        for name in names:
            for path, correction in CORRECTIONS[name].patches.items():
                owner, _, method = path.rpartition(".")
                stack.enter_context(mock.patch.object(optional(owner), method, _around(optional(path), correction)))
        outer, _trace = _trace, trace
        try:
            yield
        finally:
            _trace = outer


def _around(original: Callable[..., Any], correction: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original, updated=())(lambda *args, **kwargs: correction(original, *args, **kwargs))


def end_graph(reason: str) -> NoReturn:
    raise unimplemented(gb_type=reason, context="", explanation=reason, hints=[])


# The front end's own hooks


@corrects("capture", "output_graph.SubgraphTracer.create_proxy")
def _create_proxy(original: Any, tracer: Any, kind: str, target: Any, args: Any, *rest: Any, **options: Any) -> Any:
    tx = tracer.output_graph.current_tx
    site = tx.f_code, tx.instruction_pointer
    if kind.startswith("call"):
        _trace.before_call(site, target, args)
        if len(tracer.graph.nodes) > MAX_OPERATIONS:
            end_graph(f"the graph has over {MAX_OPERATIONS:,} operations")
        if is_handled(tx):
            end_graph("an `except` may catch an operator's error")
    proxy = original(tracer, kind, target, args, *rest, **options)
    proxy.node.meta[CALL_SITE], proxy.node.meta[BLOCKS] = site, notes_of(tracer.output_graph).blocks
    return proxy


@corrects("capture", "symbolic_convert.InstructionTranslatorBase.enter_ctx")
def _enter_context(original: Any, tx: Any, manager: Any, instruction: Any) -> Any:
    note_context(tx, manager)
    return original(tx, manager, instruction)


@corrects("split_functions", "output_graph.OutputGraph.compile_subgraph")
def _compile_subgraph(original: Any, output: Any, tx: Any, reason: Any, *args: Any, **kwargs: Any) -> Any:
    if reason.graph_break:
        _trace.before_break(reason)
    return original(output, tx, reason, *args, **kwargs)


@corrects("known_breaks", "symbolic_convert.InstructionTranslator.inline_user_function_return")
def _inline(original: Any, tx: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(function, variables.UserFunctionVariable):
        _trace.before_inlining(tx.lineno, function.get_code())
    return original(tx, function, *args, **kwargs)


@corrects("release", "guards.CheckFunctionManager.__init__")
def _make_guards(original: Any, manager: Any, code: Any, output: Any, *args: Any, **kwargs: Any) -> None:
    original(manager, code, output, *args, **kwargs)
    _trace.on_guards(manager, output)


# Autograd


@corrects("tensor_hooks", "variables.TensorVariable._method_register_hook")
def _register_hook(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not tensor.source:
        end_graph("a hook is registered on a tensor that forward computes")
    return original(tensor, *args, **kwargs)


@corrects("custom_functions", "side_effects.SideEffects.store_attr")
def _store_attribute(original: Any, effects: Any, owner: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    """A traced backward gets zeros for absent gradients, and sees Python's state as it was during forward."""
    if isinstance(owner, variables.misc.AutogradFunctionContextVariable):
        if name == "materialize_grads":
            end_graph("an autograd.Function calls set_materialize_grads")
        if not _is_settled(value.realize()):
            end_graph("an autograd.Function keeps an object that may change before backward")
    return original(effects, owner, name, value, *args, **kwargs)


def _is_settled(variable: Any) -> bool:
    """What forward has made itself is, unless it holds something that is not."""
    try:
        kind = variable.python_type()
    except NotImplementedError:  # an attribute that is being deleted, say
        return True
    if dtensor.is_group(getattr(vars(variable).get("value"), "real_obj", None)):
        return True
    is_object = isinstance(variable, variables.UserDefinedObjectVariable)
    if variable.source and (is_object or issubclass(kind, list | dict | set | collections.deque)):
        return False
    items = vars(variable).get("items", ())
    return all(_is_settled(item.realize()) for item in (items.values() if isinstance(items, dict) else items))


@corrects("checkpoints", "variables.higher_order_ops.CheckpointHigherOrderVariable._call_function")
def _checkpoint(original: Any, checkpoint: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    reentrant = "use_reentrant" not in kwargs or kwargs["use_reentrant"].as_python_constant() in (True, None)
    tensors = [x for x in (argument.realize() for argument in args) if isinstance(x, variables.TensorVariable)]
    if reentrant and not any(x.as_proxy().node.meta["example_value"].requires_grad for x in tensors):
        end_graph("no input of a reentrant checkpoint requires a gradient")  # so eager gives its parameters none
    return original(checkpoint, tx, args, kwargs)


@corrects("inner_gradients", "variables.TorchInGraphFunctionVariable.call_function")
def _call_torch(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo gives up the whole function, since Inductor's results have no gradients among them. Ours do."""
    if function.value is torch.autograd.grad:
        end_graph("autograd.grad is called")
    return original(function, *args, **kwargs)


@corrects("written_products", "variables.TorchInGraphFunctionVariable.call_function")
def _write_product(original: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """A product with `out=` is a product and a copy. Dynamo refuses a slice there, and ATen would do the work."""
    if function.value in (torch.mm, torch.bmm, torch.matmul, torch.addmm, torch.baddbmm) and "out" in kwargs:
        given = [x.realize() for x in (kwargs["out"], *args)]
        if all(isinstance(x, variables.TensorVariable) for x in given):
            product = original(function, tx, args, {name: x for name, x in kwargs.items() if name != "out"})
            result, out, *operands = (x.as_proxy().node.meta["example_value"] for x in (product, *given))
            is_alike = all((x.dtype, x.device) == (result.dtype, result.device) for x in (out, *operands))
            if is_alike and result.shape == out.shape and not (result.requires_grad or out.requires_grad):
                return given[0].call_method(tx, "copy_", [product], {})
    return original(function, tx, args, kwargs)


@corrects("scans", "variables.UserFunctionVariable.call_function")
def _scan(original: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Where ours does not fit, the generic mode is plain operators. Only Inductor can compile the pointwise one."""
    code = function.get_code()
    if code.co_name == "associative_scan" and code.co_filename == _SCANS:
        if found := as_affine_scan(tx, inspect.signature(function.fn).bind(*args, **kwargs).arguments):
            return found
        args, kwargs = args[:4], {**kwargs, "combine_mode": variables.ConstantVariable.create("generic")}
    return original(function, tx, args, kwargs)


# On fake tensors torch takes these operators apart before autocast has seen them.

_INTERPOLATIONS = "interpolate", "upsample", "upsample_nearest", "upsample_bilinear"
_WIDENED_MODES = "nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear"


@corrects("cuda_autocast", "utils.run_node")
def _interpolate(original: Any, tracer: Any, node: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
    if any(node.target is getattr(torch.nn.functional, name, None) for name in _INTERPOLATIONS):
        mode = args[3] if len(args) > 3 else kwargs.get("mode", "nearest")
        args = tuple(map(autocast.widened, args)) if mode in _WIDENED_MODES else args
    return original(tracer, node, args, kwargs, *rest)


@corrects("cuda_autocast", "_rnn_helper", inside="torch._decomp.decompositions")
def _recur(original: Any, x: Any, states: Any, *options: Any) -> Any:
    is_lstm, results = isinstance(states[0], tuple), original(x, states, *options)
    dtype = autocast.is_autocast(x, on_cpu_too=is_lstm) and autocast.recurrent_dtype(x, states[0], is_gated=True)
    return autocast.cast_floats(results, dtype) if dtype else results


# Sizes

corrects("lstm_states", "one_layer_lstm", inside="torch._decomp.decompositions")(lstm_layer)


@corrects("sequence_lengths", "_rnn_helper", inside="torch._decomp.decompositions")
def _one_time_step(original: Any, x: Any, *options: Any) -> Any:
    """On fake tensors torch loops over a sequence, which fixes its length. One step tells the results' types."""
    *_, batch_first, _ = options
    if compile_context() is None or x.dim() != 3 or x.shape[batch_first] == 0:  # another thread's, or packed
        return original(x, *options)
    y, states = original(x.narrow(int(batch_first), 0, 1), *options)
    y = y.transpose(0, int(batch_first)).repeat(x.shape[batch_first], 1, 1)
    return y.transpose(0, int(batch_first)), states


# On a small model, guards are a fifth of a step.


@corrects("fewer_guards", "guards.GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT")
def _guard_no_hooks(original: Any, builder: Any, guard: Any) -> None:
    """A hook that takes keywords is also among the plain ones."""
    if not guard.name.endswith("_with_kwargs"):
        original(builder, guard)


@corrects("fewer_guards", "symbolic_convert.InstructionTranslatorBase.get_line_of_code_header")
def _log_header(original: Any, tx: Any, lineno: int | None = None) -> str:
    """For the function's name, Dynamo would tokenise each file, even when it logs nothing."""
    return f"{tx.f_code.co_filename}:{lineno or tx.lineno} in {tx.f_code.co_qualname}"


@corrects("fewer_guards", "guards.get_verbose_code_part")
def _guard_text(original: Any, text: str, guard: Any) -> str:
    """Without the line of source behind it, which only Dynamo's logs show."""
    return text


_MARKS = "guards.GuardManager.add_dimension_marking_guard"


@corrects("fewer_guards", _MARKS, only_if=optional(f"torch._dynamo.{_MARKS}"))
@corrects("fewer_guards", "guards.GuardBuilder.AUTOGRAD_SAVED_TENSORS_HOOKS")
def _no_guard(*_: Any) -> None:
    """Marks on dimensions are hints, and sizes have guards of their own. Hooks on saved tensors are never traced."""
