"""GFLOP/s of a linear layer's three products, for ours and for torch.mm.

python benchmarks/matmul.py [--bf16] [ROWS,IN,OUT ...]
"""

import argparse
import statistics
import time

import torch

from ortmodule_kernels import choice
from ortmodule_kernels.matmul import matmul

SHAPES = ["16,64,64", "800,576,16", "150,512,2048", "1576,384,1536", "900,768,768", "900,3072,768", "150,768,30522"]


def rates(a: torch.Tensor, b: torch.Tensor, seconds: float = 0.15) -> list[float]:
    """The two take turns, so that a change of clock speed meets both."""
    times: dict = {matmul: [], torch.mm: []}
    deadline = time.perf_counter() + seconds
    while len(times[matmul]) < 3 or time.perf_counter() < deadline:
        for multiply, own in times.items():
            start = time.perf_counter()
            multiply(a, b)
            own.append(time.perf_counter() - start)
    return [2e-9 * a.numel() * b.shape[1] / statistics.median(own) for own in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, metavar="ROWS,IN,OUT")
    parser.add_argument("--bf16", action="store_true")
    args = parser.parse_args()
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    print(f"{dtype}, {torch.get_num_threads()} threads: GFLOP/s of the chosen kernel / of torch.mm")
    print(f"{'rows,in,out':16}{'forward':>22}{'input gradient':>22}{'weight gradient':>22}")
    for shape in args.shapes:
        rows, inputs, outputs = map(int, shape.split(","))
        x, w, g = (torch.randn(size).to(dtype) for size in ((rows, inputs), (outputs, inputs), (rows, outputs)))
        cells = []
        for a, b in (x, w.T), (g, w), (g.T, x):
            with choice.recording() as used:
                matmul(a, b)
            ours, theirs = rates(a, b)
            cells.append(f"{used[0][1]} {ours:4.0f} / {theirs:3.0f}".rjust(22))
        print(f"{shape:16}{''.join(cells)}")


if __name__ == "__main__":
    main()
