"""Counts one training step of a workload, under bfloat16 autocast."""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from jobs import Job, job
from torch import nn

from ortmodule import ORTModule, explain

from .backward import backward
from .counts import Counts
from .device import Gpu


class Step(NamedTuple):
    counts: Counts
    recorded: Counts  # the same step, while a CUDA graph is recorded
    gaps: list[str]  # graph breaks and fallbacks
    programs: list[str]


def on_gpu(gpu: Gpu, workload: str, depth: int | None) -> Job:
    with torch.device("meta"):
        made = job(workload, depth)
    return made._replace(model=gpu.place(made.model))


def count(gpu: Gpu, work: Job, net: Callable[..., Any], step: int, recording: bool = False) -> Counts:
    batch = {key: value.cuda() for key, value in work.batch(step).items()}
    work.model.zero_grad()
    # Transformers would take fake tensors for a trace, and skip the questions that it asks of a real mask.
    with (
        mock.patch("transformers.utils.import_utils.is_fake_tensor", lambda x: False),
        gpu.counting(recording) as counts,
    ):
        with torch.autocast("cuda", torch.bfloat16):
            loss = work.loss(net, batch)
        backward(loss)
    return counts


def count_ours(gpu: Gpu, work: Job, batches: int) -> Step:
    """The last of some batches is run again and counted. From two batches on, sizes that differ are symbolic."""
    net = wrap(work.model)
    for step in range(batches):
        count(gpu, work, net, step)
    counts, recorded = (count(gpu, work, net, batches - 1, recording) for recording in (False, True))
    return Step(counts, recorded, _gaps(net), explain(net).programs)


def count_inductor(gpu: Gpu, work: Job, batches: int) -> Counts:
    from .inductor import pretended_inductor  # which takes seconds

    with pretended_inductor(gpu):
        net = torch.compile(work.model)
        for step in range(batches):
            count(gpu, work, net, step)
        return count(gpu, work, net, batches - 1)


def gaps_on_cpu(workload: str, depth: int | None) -> list[str]:
    work = job(workload, depth)
    net = wrap(work.model)
    with torch.autocast("cpu", torch.bfloat16):
        work.loss(net, work.batch(0))
    return _gaps(net)


def wrap(model: nn.Module) -> nn.Module:
    return ORTModule(model, enable_tuning=False, log_level="ERROR")


def _gaps(net: nn.Module) -> list[str]:
    report = explain(net)
    return [*report.graph_breaks, *report.fallbacks]


class _Head(nn.Linear):
    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(super().forward(x).float(), labels)


def large_loss(gpu: Gpu, rows: int = 16384, width: int = 4096, classes: int = 128256) -> Job:
    """The projection and loss of an 8B Llama."""
    x = torch.empty(rows, width, device="cuda", requires_grad=True)
    head = gpu.place(_Head(width, classes, bias=False, device="meta"))

    def loss(net: Callable[..., Any], batch: dict[str, Any]) -> Any:
        x.grad = None
        return net(x, batch["labels"])

    return Job(head, lambda step: {"labels": torch.arange(rows)}, loss)
