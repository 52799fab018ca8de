"""A graph as straight-line Python: one line a node, and each value deleted after its last use."""

import collections
import functools
import itertools
import linecache
import math
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import facts
from graph_transformers.inference import constant_of
from ortmodule.graph.values import (
    HOST,
    TORCH_DTYPES,
    attributes_of,
    device_of,
    dtype_of,
    inputs_of,
    operator_of,
    rank_of,
)
from ortmodule.operators.contests import bind_contest
from ortmodule.operators.host import as_expression, can_run_on_host, place_on_host
from ortmodule.operators.table import Call, Wants, bind, traits_of
from ortmodule.operators.tally import Tally
from ortmodule.operators.views import copy

_numbers = itertools.count()


class Terminated(RuntimeError):
    """A run was stopped between two nodes by `ortmodule.terminate`."""


class Site(NamedTuple):
    """A call of a kernel."""

    variable: str  # under which the program finds the kernel
    node: ir.Node
    tally: Tally | None


@dataclass(eq=False)
class Program:
    """`run(values, stop)` takes its feeds out of the dictionary `values` and puts its fetches in.

    It raises `Terminated`, and empties the list `stop`, when it finds something in that list.
    """

    name: str
    graph: ir.Graph
    source: str
    namespace: dict[str, Any]
    run: Callable[[dict[str, Any], list[Any]], None]
    sites: dict[int, Site]  # by the number of the line in `source`
    kernels: list[tuple[str, str]] | None = field(default=None)  # (operator, candidate), as chosen in the first run


def emit(
    graph: ir.Graph,
    feeds: Sequence[str],
    fetches: Sequence[str],
    owned: Mapping[str, Sequence[int] | None],
    fast: bool,
    is_forward: bool,
) -> Program:
    """`feeds` and `fetches` name the graph's inputs and outputs, in order.

    A fetch in `owned` has the given order of axes in memory, or any for None. It shares memory with no input and no
    other fetch; except that a result of forward may be what backward saves, as in eager.
    """
    place_on_host(graph)
    writer = _Writer(graph, fast)
    for name, value in zip(feeds, graph.inputs, strict=True):
        writer.line(f"{writer.variable(value)} = values.pop({name!r})", [value])
    for node in graph:
        writer.write_node(node)
    writer.write_fetches(dict(zip(fetches, graph.outputs, strict=True)), owned, is_forward)

    name = _identifier(graph.name or "graph")
    source = "\n    ".join([f"def {name}(values, stop):", *writer.lines, "return"]) + "\n"
    file = f"<ortmodule {name} {next(_numbers)}>"
    exec(compile(source, file, "exec"), writer.namespace)
    program = Program(name, graph, source, writer.namespace, writer.namespace[name], writer.sites)
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # for tracebacks
    weakref.finalize(program, linecache.cache.pop, file, None)
    return program


def _terminate(stop: list[Any]) -> None:
    stop.clear()
    raise Terminated("the run was terminated")


def _in_order(x: Tensor, order: list[int]) -> Tensor:
    return x if x.permute(order).is_contiguous() else copy(x, order=order)


def _identifier(text: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", text, flags=re.ASCII)


class _Writer:
    def __init__(self, graph: ir.Graph, fast: bool) -> None:
        self.fast = fast
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"terminate": _terminate}
        self.sites: dict[int, Site] = {}
        self._names: dict[Any, str] = {}
        self._variables: dict[ir.Value, str] = {}
        self._uses = collections.Counter([*(value for node in graph for value in inputs_of(node)), *graph.outputs])
        self._roots: dict[ir.Value, frozenset[ir.Value]] = {}  # the values in whose memory a view may lie

    def variable(self, value: ir.Value) -> str:
        return self._variables.setdefault(value, f"v{len(self._variables)}")

    def line(self, statement: str, touched: Sequence[ir.Value]) -> None:
        finished = [self._variables[v] for v in dict.fromkeys(touched) if v in self._variables and not self._uses[v]]
        self.lines.append(f"{statement}; del {', '.join(finished)}" if finished else statement)

    def write_node(self, node: ir.Node) -> None:
        on_host = bool(node.outputs) and device_of(node.outputs[0]) == HOST and can_run_on_host(node)
        if on_host and (function := traits_of(node).on_host):
            call = Call(function, [Wants.PYTHON] * len(node.inputs), attributes_of(node))
        else:
            call = bind_contest(node) if facts(node).contested else bind(node, fast=self.fast)
        device = next((d for d in map(device_of, [*node.outputs, *inputs_of(node)]) if d != HOST), "cpu")
        arguments = [self._argument(value, wants, device) for value, wants in zip(node.inputs, call.wants, strict=True)]
        label = f"host_{node.op_type}" if on_host else getattr(call.function, "__name__", node.op_type)
        if operator_of(node) == "Identity":
            statement = arguments[0]
        elif (on_host or operator_of(node) == "Shape") and (expression := as_expression(node, arguments)):
            statement, on_host = expression, True
        else:
            arguments += [f"{_identifier(name)}={self._literal(value)}" for name, value in call.keywords.items()]
            statement = f"{self._global(call.function, label)}({', '.join(arguments)})"
        if node.outputs:
            statement = f"{', '.join(map(self.variable, node.outputs))} = {statement}"
        if call.is_view:
            tensors = [v for v, wants in zip(node.inputs, call.wants) if v is not None and wants is not Wants.PYTHON]
            self._roots.update(dict.fromkeys(node.outputs, frozenset().union(*map(self._roots_of, tensors))))
        elif not on_host:
            self.lines.append("if stop: terminate(stop)")
        if not on_host and operator_of(node) != "Identity":
            self.sites[len(self.lines) + 2] = Site(self._global(call.function, label), node, call.tally)
        self._uses.subtract(inputs_of(node))
        self.line(statement, [*inputs_of(node), *node.outputs])

    def write_fetches(
        self, fetches: dict[str, ir.Value], owned: Mapping[str, Sequence[int] | None], is_forward: bool
    ) -> None:
        shared = {root for name, value in fetches.items() if name not in owned for root in self._roots_of(value)}
        taken: set[ir.Value] = set()
        for name, value in fetches.items():
            on_host = device_of(value) == HOST
            text = self._argument(value, Wants.PYTHON if on_host else Wants.TENSOR, device_of(value))
            if name in owned and not on_host:
                roots, order = self._roots_of(value), None if (given := owned[name]) is None else list(given)
                foreign = any(root.producer() is None and not facts(root).donated for root in roots)
                if foreign or roots & taken or (not is_forward and roots & shared):
                    text = f"{self._global(copy, 'copy')}({text}, order={order})"
                else:
                    taken |= roots
                    if order is not None and order == sorted(order):
                        text = f"{text}.contiguous()"
                    elif order is not None:
                        text = f"{self._global(_in_order, 'in_order')}({text}, {order})"
            self.lines.append(f"values[{name!r}] = {text}")

    def _roots_of(self, value: ir.Value) -> frozenset[ir.Value]:
        return self._roots.get(value) or frozenset([value])

    def _argument(self, value: ir.Value | None, wants: Wants, device: str) -> str:
        if value is None:
            return "None"
        device = "cpu" if wants is Wants.CPU_TENSOR else device
        if value not in self._variables:
            data = constant_of(value)
            assert data is not None, f"{value.name} is read before it is computed"
            if wants is Wants.PYTHON or (wants is Wants.EITHER and data.ndim == 0):
                return self._literal(_to_python(data))
            return self._global((value, device), "constant", lambda: _to_tensor(data, dtype_of(value), device))
        variable = self._variables[value]
        if device_of(value) != HOST:
            return f"{variable}.tolist()" if wants is Wants.PYTHON else variable
        if wants in (Wants.PYTHON, Wants.EITHER):
            return variable
        # A scalar is filled in on its device, which does not wait for a GPU as a copy would.
        factory = torch.tensor if rank_of(value) else torch.scalar_tensor
        dtype = TORCH_DTYPES[dtype_of(value)]
        make = self._global(
            (factory, dtype, device), "tensor", lambda: functools.partial(factory, dtype=dtype, device=device)
        )
        return f"{make}({variable})"

    def _literal(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._literal, value))}]"
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return repr(value)
        return self._global(id(value), type(value).__name__, lambda: value)

    def _global(self, key: Any, label: str, make: Callable[[], Any] | None = None) -> str:
        """The name under which the program finds `make()`, or else `key` itself."""
        if key not in self._names:
            self._names[key] = name = f"{_identifier(label)}_{len(self._names)}"
            self.namespace[name] = make() if make else key
        return self._names[key]


def _to_python(data: np.ndarray) -> Any:
    if data.dtype.kind in "SO":
        return data.item().decode()
    return data.astype(np.float64).tolist() if data.dtype.kind == "V" else data.tolist()


def _to_tensor(data: np.ndarray, dtype: ir.DataType, device: str) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(_to_python(data), dtype=TORCH_DTYPES[dtype], device=device).reshape(data.shape)
