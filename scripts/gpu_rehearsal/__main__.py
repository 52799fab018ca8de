"""Rehearses the CUDA path with no GPU. Every figure is a count, not a time; docs/gpu.md gives the rule.

    python -m scripts.gpu_rehearsal [WORKLOAD ...] [--depth 1] [--kernels]

It exits with 1 if a budget is broken. `large_loss` names a projection and loss at 16,384 x 4,096 x 128,256.
"""

import argparse
import sys
import traceback

from jobs import ALL_WORKLOADS

from . import steps
from .counts import Counts
from .device import pretended_gpu

SHARE_OF_EAGERS_LAUNCHES = dict.fromkeys(["bert_classify", "llama_sft", "gpt2", "vit"], 0.65)  # for the others, 1
MOST_WAITS = 1
LARGE_LOSS = "large_loss"
HEADER = """Counts for one step under bfloat16 autocast, on a pretended H100. They are not times.

| Workload | Launches | Eager's | Share | Host waits | Eager's | GB moved | Eager's |
|---|--:|--:|--:|--:|--:|--:|--:|"""


def broken_budgets(workload: str, ours: steps.Step, eager: Counts) -> list[str]:
    broken, limit = [], SHARE_OF_EAGERS_LAUNCHES.get(workload, 1) * eager.launches.total()
    if workload == LARGE_LOSS:
        if ours.counts.moved.total() >= eager.moved.total():
            broken.append("it moves no fewer bytes than eager")
    elif ours.counts.launches.total() > limit:
        broken.append(f"{ours.counts.launches.total()} launches, and the budget is {int(limit)}")
    if ours.counts.waits.total() > MOST_WAITS:
        broken.append(f"the host waits for {dict(ours.counts.waits)}")
    if ours.recorded.waits:
        broken.append(f"while a CUDA graph is recorded, the host waits for {dict(ours.recorded.waits)}")
    return broken


def print_row(workload: str, ours: Counts, eager: Counts) -> None:
    launches = [counts.launches.total() for counts in (ours, eager)]
    waits = [counts.waits.total() for counts in (ours, eager)]
    moved = [f"{counts.moved.total() / 1e9:.2f}" for counts in (ours, eager)]
    cells = [f"`{workload}`", *launches, f"{launches[0] / launches[1]:.2f}", *waits, *moved]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_kernels(ours: Counts, eager: Counts) -> None:
    print(f"\n{'launches':>9}{'eager':>7}{'MB':>9}{'eager':>9}")
    for name, _ in (ours.launches + eager.launches).most_common():
        moved = "".join(f"{counts.moved[name] / 1e6:9.1f}" for counts in (ours, eager))
        print(f"{ours.launches[name]:9}{eager.launches[name]:7}{moved}  {name[:80]}")
    print(f"host waits: {dict(ours.waits)}; eager's: {dict(eager.waits)}\n")


def rehearse(workload: str, args: argparse.Namespace) -> list[str]:
    with pretended_gpu() as gpu:
        work = steps.large_loss(gpu) if workload == LARGE_LOSS else steps.on_gpu(gpu, workload, args.depth)
        eager = steps.count(gpu, work, work.model, args.batches - 1)
        ours = steps.count_ours(gpu, work, args.batches)
    print_row(workload, ours.counts, eager)
    if args.kernels:
        print_kernels(ours.counts, eager)
    if args.programs:
        print(*ours.programs, sep="\n")
    on_cpu = steps.gaps_on_cpu(workload, args.depth) if ours.gaps else []
    return broken_budgets(workload, ours, eager) + [f"only on a GPU: {gap}" for gap in ours.gaps if gap not in on_cpu]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=[*ALL_WORKLOADS, LARGE_LOSS])
    parser.add_argument("--depth", type=int, help="the number of repeated blocks; budgets are meant for the default")
    parser.add_argument("--batches", type=int, default=1, help="run before counting; 2 makes changing sizes symbolic")
    parser.add_argument("--kernels", action="store_true", help="list launches and bytes by kernel")
    parser.add_argument("--programs", action="store_true", help="print the programs that ran")
    args = parser.parse_args()
    print(HEADER)
    failures = []
    for workload in args.workloads:
        try:
            failures += [f"{workload}: {reason}" for reason in rehearse(workload, args)]
        except Exception as error:
            traceback.print_exc(limit=-6)
            failures.append(f"{workload}: it raised {error!r:.200}")
    print("", *failures or ["Every budget is kept."], sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
