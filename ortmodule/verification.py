"""`verify`: one step in eager and through ONNX, compared."""

import copy
import dataclasses
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ortmodule.capture import internals
from ortmodule.wrapper import ORTModule, restore, unwrap

# Of a tensor's largest magnitude, by the coarsest dtype of the step.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@dataclass(frozen=True)
class Verification:
    """True if nothing differs. Otherwise `name` is the first output, gradient or buffer that does, and `detail` how."""

    compared: int
    name: str | None = None
    detail: str | None = None

    def __bool__(self) -> bool:
        return self.name is None

    def __str__(self) -> str:
        if self.name is None:
            return f"all {self.compared} outputs, gradients and buffers match eager"
        return f"{self.name} differs from eager: {self.detail}"


def verify(model: nn.Module, /, *args: Any, **kwargs: Any) -> Verification:
    """Run forward and backward on copies of `model` and of the arguments, once in eager and once wrapped.

    The model, the arguments and the random generators stay as they are. The wrapped copy has `model`'s settings and
    `eager_rng`, so that dropout can be compared.
    """
    debug_options, settings = model._ortmodule_arguments if isinstance(model, ORTModule) else (None, {})
    settings = {**settings, "eager_rng": True, "save_onnx": False}
    expected = _step(copy.deepcopy(unwrap(model)), args, kwargs)
    found = _step(restore(copy.deepcopy(unwrap(model)), debug_options, settings), args, kwargs)

    dtypes = [x.dtype for x in expected.values() if isinstance(x, Tensor)]
    dtypes += [torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    tolerance = max((_TOLERANCES.get(dtype, 1e-3 * dtype.is_complex) for dtype in dtypes), default=0.0)
    # A gradient that is zero in exact arithmetic holds rounding noise from the others.
    noise = 1e-2 * max((_magnitude(x) for name, x in expected.items() if name.startswith("gradient")), default=0.0)
    for name in expected | found:
        floor = noise if name.startswith("gradient") else 0.0
        if detail := _difference(found.get(name), expected.get(name), tolerance, floor):
            return Verification(len(expected), name, detail)
    return Verification(len(expected))


def _step(model: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    copies: dict[int, Any] = {}
    for _, x in _leaves([args, kwargs], ""):
        if isinstance(x, Tensor):
            copies.setdefault(id(x), x.detach().clone().requires_grad_(x.requires_grad))
    args, kwargs = copy.deepcopy((args, kwargs), copies)
    model.zero_grad()
    python_state = random.getstate()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            outputs = dict(_leaves(model(*args, **kwargs), "output"))
            trained = [y for y in outputs.values() if isinstance(y, Tensor) and y.requires_grad]
            generator = torch.Generator().manual_seed(0)
            with internals.without_autocast():
                torch.autograd.backward(trained, [torch.randn(y.shape, generator=generator).to(y) for y in trained])
    finally:
        random.setstate(python_state)
    inputs = [*_leaves(args, "argument"), *_leaves(kwargs, "argument")]
    leaves = [*model.named_parameters(), *((name, x) for name, x in inputs if isinstance(x, Tensor) and x.is_leaf)]
    gradients = {f"gradient of {name}": x.grad for name, x in leaves if x.requires_grad}
    return outputs | gradients | {f"buffer {name}": x for name, x in model.named_buffers()}


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        children: Any = value.items()
    elif isinstance(value, list | tuple):
        children = enumerate(value)
    elif dataclasses.is_dataclass(value):
        children = vars(value).items()
    else:
        yield path, value if isinstance(value, Tensor | int | float | str | None) else type(value)
        return
    for key, child in children:
        yield from _leaves(child, f"{path}[{key!r}]")


def _magnitude(x: Any) -> float:
    return x.detach().to_dense().abs().nan_to_num(0, 0).max().item() if isinstance(x, Tensor) and x.numel() else 0.0


def _difference(found: Any, expected: Any, tolerance: float, floor: float) -> str | None:
    def describe(x: Any) -> str:
        return f"{x.dtype}{list(x.shape)}" if isinstance(x, Tensor) else repr(x)

    if describe(found) != describe(expected):
        return f"{describe(found)}, where eager has {describe(expected)}"
    if not isinstance(found, Tensor):
        return None
    found, expected = found.detach().to_dense(), expected.detach().to_dense()
    allowed = tolerance * max(_magnitude(expected), floor) if found.is_floating_point() or found.is_complex() else 0
    wrong = ~torch.isclose(found, expected, rtol=0, atol=allowed, equal_nan=True)
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements; "
        f"the first, at {list(first)}, is {found[first].item():.6g} and not {expected[first].item():.6g}"
    )
