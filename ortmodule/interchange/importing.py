"""`from_onnx`: an ONNX file as a module that trains."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from ortmodule.graph.values import name_of
from ortmodule.interchange.definitions.table import DTYPES
from ortmodule.interchange.nodes import Translator
from ortmodule.interchange.reading import File, blaming, read
from ortmodule.interchange.schedule import Schedule, run_steps
from ortmodule.private.opaque import driver
from ortmodule.wrapper import ORTModule


def from_onnx(
    path: str | os.PathLike[str], *, frozen: Collection[str] = (), trainable: Collection[str] = (), **settings: Any
) -> nn.Module:
    """The model in the file at `path`, in eval mode and wrapped in an `ORTModule` with these `settings`.

    Float initializers are its parameters, under their own names. Scalars are constants; masks, batch normalization's
    statistics and the initializers named in `frozen` are buffers. A mask or a scalar named in `trainable` trains.
    """
    path = Path(path)
    frozen, trainable = ({names} if isinstance(names, str) else set(names) for names in (frozen, trainable))
    data = path.read_bytes()
    with blaming(path):
        file = read(data, path, frozen, trainable)
        module = OnnxModule(file)
    if unknown := sorted(frozen - file.weights.keys()):
        raise ValueError(f"cannot freeze {', '.join(map(repr, unknown))}: {path} has no such initializer")
    if refused := sorted(name for name in trainable if not isinstance(file.weights.get(name), nn.Parameter)):
        names = ", ".join(map(repr, refused))
        raise ValueError(f"cannot train {names}: it is frozen, a statistic, or no float initializer of {path}")
    return ORTModule(module.eval(), **settings)


class _Program:
    """The graph of a file, ready to run. It holds no weights, so copies of a module share it."""

    def __init__(self, model: bytes, weights: int, buffers: list[int]) -> None:
        self.model, self._arguments = model, (weights, buffers)
        parsed = ir.from_proto(onnx.load_model_from_string(model))
        source, count = Translator(parsed), len(parsed.graph.inputs) - weights
        schedule = Schedule(source, [source.graph.inputs[count + index] for index in buffers])
        self.steps, self.outputs = schedule.steps[source.graph], source.graph.outputs
        self.inputs = [*source.graph.inputs, *source.large_constants]
        self.large_constants = list(source.large_constants.values())
        self.input_types = {name_of(value): _expected(value) for value in list(parsed.graph.inputs)[:count]}
        self.output_names = list(map(name_of, parsed.graph.outputs))

    def __reduce__(self) -> Any:
        return _Program, (self.model, *self._arguments)

    def __deepcopy__(self, memo: Any) -> "_Program":
        return self


class OnnxModule(nn.Module):
    """Takes the graph's inputs by position or by name, and gives its one output or a tuple of them."""

    def __init__(self, file: File) -> None:
        super().__init__()
        buffers = [index for index, x in enumerate(file.weights.values()) if not isinstance(x, nn.Parameter)]
        self._program = program = _Program(file.model.SerializeToString(), len(file.weights), buffers)
        self.input_names, self.output_names = list(program.input_types), program.output_names
        self._paths: list[list[str]] = []
        self._paths += [self._place(name, x) for name, x in file.weights.items()]
        self._paths += [self._place(f"constant_{i}", x, False) for i, x in enumerate(program.large_constants)]
        program.large_constants = []

    def _place(self, name: str, x: Tensor, persistent: bool = True) -> list[str]:
        """Dots in `name` make submodules, so that `state_dict` has the file's names. Taken ones get a `_`."""
        *folders, leaf = (part or "_" for part in name.split("."))
        owner: nn.Module = self
        path = []
        for part in folders:
            while hasattr(owner, part) and part not in owner._modules:
                part += "_"
            if part not in owner._modules:
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
            path.append(part)
        while hasattr(owner, leaf):
            leaf += "_"
        if isinstance(x, nn.Parameter):
            owner.register_parameter(leaf, x)
        else:
            owner.register_buffer(leaf, x, persistent)
        return [*path, leaf]

    @driver
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        program = self._program
        given = [*self.named_inputs(args, kwargs).values(), *self._tensors()]
        values = dict(zip(program.inputs, given))
        outputs = run_steps(program.steps, values, program.outputs, _device_of(given), self.training)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def named_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a call in the graph's order, checked against the file."""
        names = self.input_names
        if len(args) + len(kwargs) != len(names) or any(name not in kwargs for name in names[len(args) :]):
            raise TypeError(f"the model takes the inputs {names}, and got {len(args)} by position and {list(kwargs)}")
        inputs = dict(zip(names, [*args, *[kwargs[name] for name in names[len(args) :]]]))
        for name, x in inputs.items():
            if (expected := self._program.input_types[name]) is not None:
                _check(name, x, *expected)
        return inputs

    def as_onnx(self) -> tuple[ir.Model, dict[ir.Value, Tensor]]:
        """The file's graph, whose last inputs are the weights, and their present values."""
        model = ir.from_proto(onnx.load_model_from_string(self._program.model))
        return model, dict(zip(list(model.graph.inputs)[len(self.input_names) :], self._tensors()))

    def _tensors(self) -> list[Tensor]:
        tensors = []
        for path in self._paths:
            found: Any = self
            for part in path:
                found = getattr(found, part)
            tensors.append(found)
        return tensors


def _expected(value: ir.Value) -> tuple[torch.dtype, list[Any] | None] | None:
    if not isinstance(value.type, ir.TensorType):
        return None
    shape = None if value.shape is None else [size if isinstance(size, int) else str(size) for size in value.shape]
    return DTYPES[value.type.dtype], shape


def _check(name: str, x: Any, dtype: torch.dtype, shape: list[Any] | None) -> None:
    """Any float may stand for another, as the module may have been converted or run under autocast."""
    if not isinstance(x, Tensor):
        raise TypeError(f"the input {name!r} must be a tensor, not {type(x).__name__}")
    if x.dtype != dtype and not (x.dtype.is_floating_point and dtype.is_floating_point):
        raise TypeError(f"the input {name!r} must be of {dtype}, not {x.dtype}")
    if shape is not None and (
        len(shape) != x.dim() or any(isinstance(want, int) and 0 <= want != got for want, got in zip(shape, x.shape))
    ):
        raise ValueError(f"the input {name!r} must have the shape {shape}, not {list(x.shape)}")


def _device_of(values: list[Any]) -> torch.device:
    for x in reversed(values):
        if isinstance(x, Tensor):
            return x.device
    return torch.device("cpu")
