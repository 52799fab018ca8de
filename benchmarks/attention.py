"""Times the attention back ends, forward plus backward, and shows how their memory grows.

    python benchmarks/attention.py speed  [--bf16] [--device cuda] [--with cpp,efficient,flash,sdpa,eager]
    python benchmarks/attention.py memory [the same options]

`speed` gives the best of several turns. Its GFLOP/s count the seven products of a fused forward and backward over the
scores that the masks leave. `memory` runs each figure in a process of its own, and gives the peak above the inputs.
"""

import argparse
import ctypes
import math
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.nn.functional import dropout, scaled_dot_product_attention

from ortmodule_kernels.attention import Options, reference
from ortmodule_kernels.attention.dispatch import BACK_ENDS
from ortmodule_kernels.attention.problem import Problem

HEAD_SIZE = 64
PROBLEMS = {  # batch, heads, key heads, length, options, padded, learned bias
    "causal 2048, dropout": (1, 4, 4, 2048, Options(causal=True, dropout=0.1), False, False),
    "causal 2048": (1, 4, 4, 2048, Options(causal=True), False, False),
    "causal 256, dropout": (2, 12, 12, 256, Options(causal=True, dropout=0.1), False, False),
    "grouped causal 256, padded": (4, 9, 3, 256, Options(causal=True), True, False),
    "dense 197": (8, 6, 6, 197, Options(), False, False),
    "dense 50": (32, 12, 12, 50, Options(), False, False),
    "padded 128, dropout": (8, 12, 12, 128, Options(dropout=0.1), True, False),
    "learned bias 192, padded, dropout": (4, 8, 8, 192, Options(dropout=0.1), True, True),
}


def build(args, batch, heads, key_heads, length, options, padded, learned):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    with torch.device(args.device):
        q, k, v, grad = (
            torch.randn(batch, length, count, HEAD_SIZE, dtype=dtype).transpose(1, 2)
            for count in (heads, key_heads, key_heads, heads)
        )
        bias = torch.randn(1, heads, length, length, dtype=dtype) if learned else None
        keep = torch.arange(length) < torch.linspace(length / 2, length, batch).view(-1, 1, 1, 1) if padded else None
    return Problem.checked(q, k, v, bias, keep, 1, options), grad


def fused_step(back_end, problem, grad):
    back_end.backward(problem, grad, *back_end.forward(problem), problem.bias is not None)


def torch_step(name, problem, grad):
    q, k, v, *bias = leaves = [x.detach().requires_grad_() for x in problem[:4] if x is not None]
    options = problem.options
    plain = name == "sdpa" and problem.keep is None
    mask = None if plain else reference.visible(problem, range(q.shape[2]))
    if name == "sdpa":
        mask = bias[0].where(mask, -math.inf) if bias else mask
        out = scaled_dot_product_attention(q, k, v, mask, options.dropout, options.causal and plain, enable_gqa=True)
    else:
        k, v = (reference.repeat_groups(x, q.shape[1]) for x in (k, v))
        scores = q @ k.mT * problem.scale
        scores = scores + bias[0] if bias else scores
        out = dropout((scores if mask is None else scores.where(mask, -math.inf)).softmax(-1), options.dropout) @ v
    torch.autograd.grad(out, leaves, grad)


def step_of(name, problem, grad):
    """None if the back end refuses the problem."""
    if name not in BACK_ENDS:
        return lambda: torch_step(name, problem, grad)
    refused = BACK_ENDS[name].refusal(problem, problem.bias is not None)
    return None if refused else lambda: fused_step(BACK_ENDS[name], problem, grad)


def seconds(step, device):
    synchronize = torch.get_device_module(device).synchronize
    times = []
    while len(times) < 3 or (len(times) < 30 and sum(times[1:]) < 0.25):
        synchronize()
        start = time.perf_counter()
        step()
        synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def speed(args):
    print(f"{'ms (GFLOP/s)':34}" + "".join(f"{name:>18}" for name in args.names))
    for title, sizes in PROBLEMS.items():
        problem, grad = build(args, *sizes)
        seen = reference.visible(problem, range(problem.q.shape[2]))
        scores = math.prod(problem.scores_shape) * (1 if seen is None else seen.float().mean().item())
        cells = []
        for name in args.names:
            step = step_of(name, problem, grad)
            taken = step and seconds(step, args.device)
            cells.append(f"{taken * 1e3:.2f} ({7 * 2 * HEAD_SIZE * scores / taken / 1e9:.0f})" if step else "refused")
        print(f"{title:34}" + "".join(f"{cell:>18}" for cell in cells), flush=True)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak(args):
    (name,) = args.names
    warm_up, step = (
        step_of(name, *build(args, 1, 4, 4, length, Options(causal=True, dropout=args.dropout), False, False))
        for length in (64, args.length)
    )
    if step is None:
        return print("refused")
    warm_up()
    if args.device == "cpu":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        step()
        return print(f"{(resident('VmHWM') - before) / 2**20:.0f}")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return print(f"{(torch.cuda.max_memory_allocated() - before) / 2**20:.0f}")


def memory(args):
    print(f"{'MiB, causal, 4 heads of 64':34}" + "".join(f"{name:>18}" for name in args.names))
    for length in 1024, 10240:
        command = [sys.executable, __file__, "peak", *sys.argv[2:], f"--length={length}", "--with"]
        runs = [subprocess.run([*command, name], capture_output=True, text=True) for name in args.names]
        print(f"{length:<34}" + "".join(f"{run.stdout.strip() or 'failed':>18}" for run in runs), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory", "peak"])
    parser.add_argument(
        "--with", dest="names", type=lambda text: text.split(","), default=[*BACK_ENDS, "sdpa", "eager"]
    )
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dropout", type=float, default=0.1, help="for memory")
    parser.add_argument("--length", type=int, default=1024, help="for peak, which is one figure of memory")
    arguments = parser.parse_args()
    {"speed": speed, "memory": memory, "peak": peak}[arguments.what](arguments)
