"""Times the fused unscale, GradScaler, FusedAdam and FP16_Optimizer against the same work in torch calls.

python benchmarks/optimizer.py [--device cuda] [--bf16] [unscale] [scaler] [adam] [step]
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from ortmodule.amp import GradScaler, unscale_fp16_grads_into_fp32_grads
from ortmodule.optim import AdamWMode, FP16_Optimizer, FusedAdam

SCALE = 1024.0
_sizes = random.Random(0)
SHAPES = {
    "300 small": [(int(2 ** _sizes.uniform(0, 12)),) for _ in range(300)],
    "300 mixed": [(int(2 ** _sizes.uniform(0, 17)),) for _ in range(300)],
    "8 large": [(2048, 2048)] * 8,
}


def parameters(shapes: list, dtype: torch.dtype, device: str) -> list[nn.Parameter]:
    values = [torch.rand(shape, device=device).sub_(0.5).to(dtype) for shape in shapes]
    weights = [nn.Parameter(value) for value in values]
    for weight, value in zip(weights, values):
        weight.grad = value.clone()
    return weights


def milliseconds(*functions: Callable[[], object], seconds: float = 0.7) -> list[float]:
    """Medians. The functions take turns, so that a change of clock speed meets them all."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    times: list[list[float]] = [[] for _ in functions]
    while len(times[0]) < 7 or sum(sum(own[2:]) for own in times) < seconds:
        for function, own in zip(functions, times):
            wait()
            start = time.perf_counter()
            function()
            wait()
            own.append(time.perf_counter() - start)
    return [1e3 * statistics.median(own[2:]) for own in times]


def report(title: str, ours: float, theirs: float, rival: str, note: str = "") -> None:
    print(f"{title:28}{ours:8.2f} ms   {rival} {theirs:.2f} ms   {theirs / ours:.2f}x{note}", flush=True)


def unscale(name: str, dtype: torch.dtype, device: str) -> None:
    halves = parameters(SHAPES[name], dtype, device)
    our_masters, their_masters = (parameters(SHAPES[name], torch.float32, device) for _ in range(2))
    found = torch.zeros(1, dtype=torch.int32, device=device)
    source = torch.rand(sum(half.numel() for half in halves), device=device)
    target = source.clone()

    def fused(masters: list[nn.Parameter]) -> None:
        unscale_fp16_grads_into_fp32_grads(halves, masters, found, SCALE)

    def loop(masters: list[nn.Parameter]) -> None:
        for half, master in zip(halves, masters):
            unscaled = half.grad.float() * (1 / SCALE)
            master.grad = unscaled if master.grad is None else master.grad.add_(unscaled)
            found.logical_or_(~half.grad.isfinite().all())

    def run(function: Callable, masters: list[nn.Parameter], mode: str) -> None:
        for master in masters if mode == "create" else ():
            master.grad = None
        function(masters)

    for mode, bytes_moved in ("add", 10), ("create", 6):
        rivals = partial(run, fused, our_masters, mode), partial(run, loop, their_masters, mode)
        ours, theirs, copy = milliseconds(*rivals, partial(target.copy_, source), seconds=0.5)
        share = f"   {bytes_moved / ours / (8 / copy):.0%} of a copy's {8e-6 * len(source) / copy:.0f} GB/s"
        report(f"unscale, {mode}, {name}", ours, theirs, "loop", share * ("large" in name))


def scaler(name: str, dtype: torch.dtype, device: str) -> None:
    def rival(kind: type[torch.amp.GradScaler]) -> Callable[[], None]:
        own = kind(device, init_scale=1.0001)  # so that gradients never become subnormal
        optimizer = torch.optim.SGD(parameters(SHAPES[name], torch.float32, device))
        own.scale(torch.zeros((), device=device))
        return lambda: own.unscale_(optimizer) or own.update()

    report(f"GradScaler, {name}", *milliseconds(rival(GradScaler), rival(torch.amp.GradScaler)), "torch's")


def adam(name: str, dtype: torch.dtype, device: str) -> None:
    ours = FusedAdam(
        parameters(SHAPES[name], torch.float32, device), weight_decay=0.01, adam_w_mode=AdamWMode.ADAMW_TORCH
    )
    theirs = torch.optim.AdamW(parameters(SHAPES[name], torch.float32, device), fused=True)
    report(f"FusedAdam, {name}", *milliseconds(ours.step, theirs.step), "AdamW(fused=True)")


def step(name: str, dtype: torch.dtype, device: str) -> None:
    """Torch gets its best calls: a foreach or fused one for each stage, into buffers that it keeps."""
    inner = FusedAdam(parameters(SHAPES[name], dtype, device), weight_decay=0.01, adam_w_mode=AdamWMode.ADAMW_TORCH)
    optimizer = FP16_Optimizer(inner, init_scale=SCALE)
    optimizer.backward(torch.zeros((), device=device, requires_grad=True))

    def ours() -> None:
        optimizer.clip_master_grads(0.01)
        optimizer.step()

    halves, masters = parameters(SHAPES[name], dtype, device), parameters(SHAPES[name], torch.float32, device)
    adamw, scaler = torch.optim.AdamW(masters, fused=True), torch.amp.GradScaler(device, SCALE)
    scaler.scale(torch.zeros((), device=device))

    @torch.no_grad()
    def theirs() -> None:
        torch._foreach_copy_([master.grad for master in masters], [half.grad for half in halves])
        scaler.unscale_(adamw)
        nn.utils.clip_grad_norm_(masters, 0.01, foreach=True)
        scaler.step(adamw)
        scaler.update()
        torch._foreach_copy_(halves, masters)

    report(f"FP16_Optimizer, {name}", *milliseconds(ours, theirs), "torch calls")


def main() -> None:
    parts = {part.__name__: part for part in (unscale, scaler, adam, step)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true")
    args = parser.parse_args()
    for part in args.parts:
        for name in SHAPES:
            parts[part](name, torch.bfloat16 if args.bf16 else torch.float16, args.device)


if __name__ == "__main__":
    main()
