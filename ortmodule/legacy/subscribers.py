"""Writes statistics of activations and their gradients to files, to find where two runs part ways.

The writing is a torch operator, so it is captured with the model and reports the values that the graph computes.
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor, nn

from ortmodule.private import internals
from ortmodule.wrapper import unwrap

__all__ = ["GlobalSubscriberManager", "StatisticsSubscriber", "inspect_activation"]

ORDER_FILE = "order.txt"
_VALUES_SHOWN = 128


class StatisticsSubscriber:
    """For steps from `start_step` up to `end_step`, writes a file for each tensor into `output_dir/step_N`."""

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        start_step: int | None = None,
        end_step: int | None = None,
        override_output_dir: bool = False,
        run_on_cpu: bool = False,
        bucket_size: int = 2**29,
    ) -> None:
        if bucket_size < 1:
            raise ValueError(f"bucket_size must be at least 1, not {bucket_size}")
        self._folder = Path(output_dir).absolute()
        make_way(self._folder, override_output_dir, "override_output_dir=True")
        self._steps = range(start_step or 0, 2**63 if end_step is None else end_step)
        self._run_on_cpu, self._bucket_size = run_on_cpu, bucket_size

    def write(self, tensor: Tensor, name: str, step: int, in_any_step: bool) -> None:
        if not (in_any_step or step in self._steps):
            return
        file = self._folder / f"step_{step}" / quote(name, safe=" ")
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists():
            with (file.parent / ORDER_FILE).open("a", encoding="utf-8") as order:
                print(file.name, file=order)
        file.write_text(f"{name}\n{self._statistics(tensor.detach())}\n", encoding="utf-8")

    def _statistics(self, tensor: Tensor) -> str:
        flat = (tensor.cpu() if self._run_on_cpu else tensor).flatten()
        lines = [f"shape: {list(tensor.shape)}", f"dtype: {tensor.dtype}", f"size: {len(flat)}"]
        if len(flat):
            buckets = flat.split(self._bucket_size)  # which bounds the temporary memory
            mean = sum(bucket.sum(dtype=torch.float64) for bucket in buckets) / len(flat)
            variance = sum((bucket.double() - mean).square().sum() for bucket in buckets) / max(len(flat) - 1, 1)
            numbers = {"min": flat.min(), "max": flat.max(), "mean": mean, "std": variance**0.5}
            lines += [f"{name}: {float(number):.9g}" for name, number in numbers.items()]
            tests = {"nan": torch.isnan, "inf": torch.isinf, "neg": lambda x: x < 0, "pos": lambda x: x > 0}
            for name, test in (tests | {"zero": lambda x: x == 0}).items():
                lines.append(f"{name}: {sum(int(test(bucket).sum()) for bucket in buckets)}")
        return "\n".join([*lines, f"first values: {flat[:_VALUES_SHOWN].tolist()}"])


def make_way(folder: Path, replace: bool, option: str) -> None:
    if not folder.exists():
        return
    if not replace:
        raise FileExistsError(f"{folder} exists; choose another folder, or have it deleted with {option}")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise ValueError(f"{folder} holds the working directory, so it is not deleted")
    shutil.rmtree(folder)


class SubscriberManager:
    """A step is one call of a subscribed module."""

    def __init__(self) -> None:
        self.subscribers: list[StatisticsSubscriber] = []
        self.step = torch.tensor(-1, device="cpu")  # a graph would be captured again for each new int

    def subscribe(self, module: nn.Module, subscribers: Sequence[StatisticsSubscriber]) -> None:
        if not isinstance(module, nn.Module):
            raise ValueError(f"module must be a torch.nn.Module, not {type(module).__name__}")
        if not subscribers or not all(isinstance(each, StatisticsSubscriber) for each in subscribers):
            raise ValueError("subscribers must be a list of one or more StatisticsSubscribers")
        first = len(self.subscribers)
        self.subscribers += subscribers
        self.step = torch.tensor(-1, device="cpu")
        module = unwrap(module)
        module.register_forward_pre_hook(_next_step)
        for index, child in enumerate(module.modules()):
            child.register_forward_hook(_Watch(f"{type(child).__name__}_{index}", first, len(self.subscribers)))


GlobalSubscriberManager = SubscriberManager()


def inspect_activation(activation_name: str, tensor: Tensor) -> Tensor:
    """Gives a copy of `tensor` to go on with. Its value and gradient are written in every step."""
    if not GlobalSubscriberManager.subscribers:
        raise RuntimeError("inspect_activation needs GlobalSubscriberManager.subscribe(model, [subscriber]) first")
    everyone = [0, len(GlobalSubscriberManager.subscribers)]
    return _inspect(tensor, GlobalSubscriberManager.step, activation_name, "forward", everyone, True)


def _next_step(module: nn.Module, args: Any) -> None:
    GlobalSubscriberManager.step = GlobalSubscriberManager.step + 1


class _Watch:
    def __init__(self, name: str, first: int, end: int) -> None:
        self.name, self.readers = name, (first, end)

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        leaves, structure = internals.flatten(output)
        tensors = [position for position, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        for number, position in enumerate(tensors):
            name, step = f"{self.name}_{number}th_output", GlobalSubscriberManager.step
            leaves[position] = _inspect(leaves[position], step, name, "forward", list(self.readers), False)
        return internals.unflatten(leaves, structure)


@torch.library.custom_op("ortmodule::inspect", mutates_args=())
def _inspect(x: Tensor, step: Tensor, name: str, phase: str, readers: list[int], in_any_step: bool) -> Tensor:
    """`readers` is a range of the manager's subscribers."""
    for subscriber in GlobalSubscriberManager.subscribers[slice(*readers)]:
        subscriber.write(x, f"{name}_{phase}", int(step), in_any_step)
    return x.clone()


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.step, ctx.label, _, ctx.readers, ctx.in_any_step = inputs


def _inspect_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _inspect(gradient, ctx.step, ctx.label, "backward", ctx.readers, ctx.in_any_step), *[None] * 5


_inspect.register_fake(lambda x, *_: torch.empty_like(x))
_inspect.register_autograd(_inspect_gradient, setup_context=_remember)
