"""`verify`: one step in eager and through ONNX, compared."""

import copy
import dataclasses
import functools
import inspect
import random
import statistics
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ortmodule.executor.profiling import now
from ortmodule.fallback import is_ours
from ortmodule.graph.values import ONNX_DTYPES
from ortmodule.private import internals
from ortmodule.session import census
from ortmodule.session.copying import independent_copy
from ortmodule.session.entries import in_eager
from ortmodule.wrapper import ORTModule, reconfigure, session_of, unwrap

# Of a tensor's largest magnitude, by the coarsest dtype of the step.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_WARM_UP = 3


class Timing(NamedTuple):
    """Seconds for forward and backward."""

    eager: float
    wrapped: float

    @property
    def speedup(self) -> float:
        return self.eager / self.wrapped

    def __str__(self) -> str:
        times = f"{1e3 * self.wrapped:.3g} ms a step, against {1e3 * self.eager:.3g} ms in eager"
        return f"{times}: {self.speedup:.2f} times as fast"


@dataclass(frozen=True)
class Verification:
    """True if nothing differs. Otherwise `name` is the first output, gradient or buffer that does, and `detail` how.

    If nothing ran in a graph, it is false too, and `name` is "capture".
    """

    compared: int
    name: str | None = None
    detail: str | None = None
    _call: Any = dataclasses.field(default=None, compare=False, repr=False)

    def __bool__(self) -> bool:
        return self.name is None

    def __str__(self) -> str:
        if self.name is None:
            return f"all {self.compared} outputs, gradients and buffers match eager"
        return (
            f"nothing was captured: {self.detail}"
            if self.name == "capture"
            else f"{self.name} differs from eager: {self.detail}"
        )

    def time(self, steps: int = 10) -> Timing:
        """The median of `steps` steps on each side, which take turns on new copies, after a warm-up."""
        if steps < 1:
            raise ValueError(f"steps={steps} is not allowed: expected at least 1")
        subject, args, kwargs = self._call
        model, call = _copy_of(subject, save_onnx=False)
        seconds: dict[bool, list[float]] = {True: [], False: []}
        for step in range(_WARM_UP + steps):
            for is_eager in (step % 2 == 0, step % 2 == 1):
                _step(model, functools.partial(in_eager, call) if is_eager else call, args, kwargs, seconds[is_eager])
        return Timing(*(statistics.median(seconds[is_eager][_WARM_UP:]) for is_eager in (True, False)))


def verify(model: Any, /, *args: Any, **kwargs: Any) -> Verification:
    """Run forward and backward on copies of `model` and of the arguments, once in eager and once wrapped.

    `model` may also be a method, such as `model.training_step`. The model, the arguments and the random generators stay
    as they are. The wrapped copy has `model`'s settings and `eager_rng`, so that dropout can be compared, but
    not `zero_padding`.
    """
    reference, call = _copy_of(model, save_onnx=False)
    expected = _step(reference, functools.partial(in_eager, call), args, kwargs, [])
    wrapper, call = _copy_of(model, eager_rng=True, zero_padding=False, save_onnx=False)
    found = _step(wrapper, call, args, kwargs, [])
    result = functools.partial(Verification, len(expected), _call=(model, args, kwargs))

    dtypes = [x.dtype for x in expected.values() if isinstance(x, Tensor)]
    dtypes += [torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    plans = session_of(wrapper).record.plans  # which know of an autocast inside the model
    kinds = {value.dtype for plan in plans for value in plan.values.values()}
    dtypes += [dtype for dtype in _TOLERANCES if ONNX_DTYPES[dtype] in kinds and dtype.itemsize == 2]
    tolerance = max((_TOLERANCES.get(dtype, 1e-3 * dtype.is_complex) for dtype in dtypes), default=0.0)
    # A gradient that is zero in exact arithmetic holds rounding noise from the others.
    noise = 1e-2 * max((_magnitude(x) for name, x in expected.items() if name.startswith("gradient")), default=0.0)
    for name in expected | found:
        floor = noise if name.startswith("gradient") else 0.0
        if detail := _difference(found.get(name), expected.get(name), tolerance, floor):
            return result(name, detail)
    if not plans:
        reason = next(iter(session_of(wrapper).record.fallbacks), "the call computes nothing with tensors")
        return result("capture", str(reason))
    return result()


@census.uncounted()
def _copy_of(subject: Any, **settings: Any) -> tuple[nn.Module, Callable[..., Any]]:
    """A wrapped copy of the model, and what is to be called on it."""
    model = subject.__self__ if inspect.ismethod(subject) else subject
    if not isinstance(model, nn.Module):
        raise TypeError(f"verify takes a module or a method of one, not {type(subject).__name__}")
    twin = independent_copy(model)
    twin = twin if isinstance(twin, ORTModule) else ORTModule(twin)
    reconfigure(twin, None, settings)
    if subject is model:
        return twin, twin
    if subject == model.forward:
        return twin, twin.forward
    method = inspect.unwrap(subject.__func__, stop=lambda function: not is_ours(function.__code__.co_filename))
    return twin, lambda *args, **kwargs: session_of(twin).run(
        unwrap(twin), types.MethodType(method, twin), args, kwargs
    )


def _step(model: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any, seconds: list[float]) -> dict[str, Any]:
    copies: dict[int, Any] = {}
    for _, x in _leaves([args, kwargs], ""):
        if isinstance(x, Tensor):
            copies.setdefault(id(x), x.detach().clone().requires_grad_(x.requires_grad))
    args, kwargs = copy.deepcopy((args, kwargs), copies)
    model.zero_grad()
    python_state = random.getstate()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            start = now()
            outputs = dict(_leaves(call(*args, **kwargs), "output"))
            forward = now() - start
            trained = [y for y in outputs.values() if isinstance(y, Tensor) and y.requires_grad]
            generator = torch.Generator().manual_seed(0)
            seeds = [torch.randn(y.shape, generator=generator).to(y) for y in trained]
            with internals.without_autocast():
                start = now()
                torch.autograd.backward(trained, seeds)
                seconds.append(forward + now() - start)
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
