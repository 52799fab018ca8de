"""A module's whole forward as one graph for inference, from a single run on fake tensors with symbolic sizes.

No call follows this one, so Dynamo's guards and graph breaks have no use here: the tracer watches the module itself.
"""

import contextlib
import copy
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.fx.experimental import symbolic_shapes

from ortmodule.capture.interpreter import tracing
from ortmodule.capture.recorder import Recorder
from ortmodule.capture.tracer import Tracer
from ortmodule.fallback import Uncapturable, users_line
from ortmodule.graph.values import new_value
from ortmodule.private import internals
from ortmodule.private.fakes import (
    ConstantSource,
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    as_for_export,
    decomposition_table,
)

_READS_DATA = (
    symbolic_shapes.GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)


@dataclass
class Whole:
    graph: ir.Graph  # its inputs are the arguments' tensors, then the keys of `state`
    state: dict[ir.Value, Tensor]  # the module's own parameters and buffers
    conditions: list[str]  # what the run assumed about the symbolic sizes


def capture_whole(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    call: Callable[[list[Tensor]], Mapping[str, Tensor]],
    translations: Mapping[Any, Callable[..., Any]],
    decompositions: Mapping[Any, Callable[..., Any]],
) -> Whole:
    """`call` runs `module` on stand-ins for `inputs`, and names its results. What it does to the module is undone.

    Torch holds a size of one to be fixed. So that a batch or a sequence of one stays dynamic, it is first tried as two.
    """
    trials = [
        tuple(
            tuple(2 if size == 1 and axis < axes else size for axis, size in enumerate(x.shape))
            for x in inputs.values()
        )
        for axes in (2, 1, 0)
    ]
    *widened, exact = dict.fromkeys(trials)
    for shapes in widened:
        with contextlib.suppress(Exception):
            return _capture(module, inputs, shapes, call, translations, decompositions)
    return _capture(module, inputs, exact, call, translations, decompositions)


def _capture(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    shapes: Sequence[Sequence[int]],
    call: Callable[[list[Tensor]], Mapping[str, Tensor]],
    translations: Mapping[Any, Callable[..., Any]],
    decompositions: Mapping[Any, Callable[..., Any]],
) -> Whole:
    sizes = symbolic_shapes.ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    mode = FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True)
    owned = dict([*module.named_parameters(), *module.named_buffers()])
    fakes: list[Any] = [
        _symbolic(mode, x, shape, index) for index, (x, shape) in enumerate(zip(inputs.values(), shapes))
    ]
    stand_ins: dict[int, Any] = {id(x): mode.from_tensor(x, static_shapes=True) for x in owned.values()}
    examples = {
        size.node.expr: example
        for fake, x in zip(fakes, inputs.values())
        for size, example in zip(fake.shape, x.shape)
        if isinstance(size, torch.SymInt)
    }
    with restored(module), as_for_export(), tracing(mode) as symbols, torch.no_grad():
        for part in module.modules():
            for table in (part._parameters, part._buffers):
                table.update({name: stand_ins[id(x)] for name, x in table.items() if id(x) in stand_ins})
        ones = {symbol for symbol, example in examples.items() if example == 1}
        tracer = _Decomposer(Recorder(symbols, False, translations), decompositions, ones, sizes.guards)
        g, input_shapes = tracer.recorder.g, [x.shape for x in fakes]
        for name, x in zip(inputs, fakes):
            for axis, size in enumerate(x.shape):
                symbols.define(size, f"{name}_dim{axis}")
        for name, x in zip([*inputs, *owned], [*fakes, *stand_ins.values()]):
            g.graph.inputs.append(tracer.track(x, new_value(symbols.type_of(x), name)).value)
        try:
            with tracer:
                results = call(fakes)
        except (*_READS_DATA, NotImplementedError) as error:
            reason = "the model's path or a size depends on a tensor's values"
            reason = f"{reason} ({error})" if isinstance(error, _READS_DATA) else str(error)
            raise Uncapturable(reason, users_line(traceback.extract_tb(error.__traceback__))) from error
        for name, y in results.items():
            g.graph.outputs.append(g.Identity(tracer.read(y), like=symbols.type_of(y)))
            g.graph.outputs[-1].name = name
        for value, shape in zip(g.graph.inputs, input_shapes):  # the run has shown which sizes are fixed, or equal
            value.shape = ir.Shape(list(map(symbols.dim, shape)))
    if any(sizes.replace(symbol).subs(examples) != 1 for symbol in ones):
        raise Uncapturable("the example does not fit the sizes that were found")
    state = dict(zip(g.graph.inputs[len(inputs) :], owned.values()))
    return Whole(g.graph, state, list(map(symbols.in_words, _conditions(sizes, tracer.own_guards))))


@contextlib.contextmanager
def restored(module: nn.Module) -> Iterator[None]:
    """Put back each submodule's attributes afterwards, and the contents of those that are dicts and lists."""
    tables: list[Any] = [vars(part) for part in module.modules()]
    tables += [value for table in tables for value in table.values() if type(value) in (dict, OrderedDict, list)]
    saved = [(table, copy.copy(table)) for table in tables]
    try:
        yield
    finally:
        for table, contents in saved:
            table.clear()
            table.update(contents) if isinstance(table, dict) else table.extend(contents)


def _symbolic(mode: Any, x: Tensor, shape: Sequence[int], index: int) -> Tensor:
    context: Any = symbolic_shapes.StatelessSymbolicContext([symbolic_shapes.DimDynamic.DYNAMIC] * x.dim())
    source = ConstantSource(f"input{index}")
    sized = mode.from_tensor(torch.empty(shape, device="meta"), source=source, symbolic_context=context)
    with mode:
        return torch.empty(sized.shape, dtype=x.dtype, device=x.device)


def _conditions(sizes: Any, ignored: set[int]) -> list[Any]:
    """What the run assumed, beyond the fixed and the equal sizes that the inputs' shapes state."""
    found = [sizes.replace(guard.expr) for index, guard in enumerate(sizes.guards) if index not in ignored]
    found += [f"{symbol} == {size}" for symbol, size in sizes.replacements.items() if not sizes.replace(size).is_Atom]
    return [condition for condition in dict.fromkeys(found) if str(condition) != "True"]


class _Decomposer(Tracer):
    """Opens each operator that has no translation. Nodes get the name of the operator that the model itself called."""

    def __init__(
        self, recorder: Recorder, decompositions: Mapping[Any, Callable[..., Any]], ones: set[Any], guards: list[Any]
    ) -> None:
        super().__init__(recorder)
        self._ones = ones  # the sizes that are one in the example
        self._decompositions = decompositions
        self._open: list[Any] = []
        self._guards = guards
        # An operator's guards check its arguments or pick its kernel, as any runtime will. Those of a slice say more.
        self.own_guards: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim":
            return op(*args, **(kwargs or {}))
        if op.overloadpacket is torch.ops.aten.squeeze and args[0].dim():
            axes = internals.leaves(args[1:]) or range(args[0].dim())
            if any(isinstance(size := args[0].shape[a], torch.SymInt) and size.node.expr in self._ones for a in axes):
                raise NotImplementedError("a size of one is squeezed")
        if not self._open:
            place = users_line(traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)[::-1])
            self.recorder.called, self.recorder.g.facts.source = str(op).removesuffix(".default"), place
        parts = None if op in self._open else self._parts_of(op)
        self._open.append(op)
        known = len(self._guards)
        try:
            if parts is not None:
                with self, torch.overrides.enable_reentrant_dispatch():
                    result = parts(*args, **(kwargs or {}))
                if result is not NotImplemented:
                    return result
            return super().__torch_dispatch__(op, types, args, kwargs)
        finally:
            self._open.pop()
            if op is not torch.ops.aten.slice.Tensor:
                self.own_guards.update(range(known, len(self._guards)))

    def _parts_of(self, op: Any) -> Callable[..., Any] | None:
        twin = None if op in self._decompositions else internals.out_of_place(op)
        if twin is not None and torch.Tag.inplace_view not in op.tags:
            return lambda x, *args, **kwargs: x.copy_(twin(x, *args, **kwargs))
        if op in self._decompositions or op in self.recorder.translations:
            return self._decompositions.get(op)
        if op.namespace == "prims":
            return op.impl_aten
        if op.is_view or not internals.is_dispatched(op.name()):
            return None
        return op.decompose if internals.has_kernel(op, "CompositeImplicitAutograd") else decomposition_table.get(op)
