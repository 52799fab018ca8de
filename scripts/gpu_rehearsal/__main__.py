"""Rehearses the CUDA path with no GPU. Every figure is a count, not a time; counts.py gives the rule.

    python -m scripts.gpu_rehearsal [PART ...] [--depth 1] [--kernels] [--inductor]

A part is a workload to count; `large_loss`, a projection and loss at 16,384 x 4,096 x 128,256; `values`, whole steps in
Triton's interpreter; or `sm_80`, `sm_90` or `gfx942`, to compile for. The exit status is 1 if a budget is broken.
"""

import argparse
import subprocess
import sys
import traceback

from jobs import ALL_WORKLOADS

from triton_targets import TARGETS

from . import ROOT, steps
from .budgets import LARGE_LOSS, broken_budgets
from .counts import Counts
from .device import pretended_gpu

COUNTED = [*ALL_WORKLOADS, LARGE_LOSS]
COMPILED = {target.name: target for target in TARGETS}
HEADER = """Counts for one step under bfloat16 autocast, on a pretended H100. They are not times.
Each cell has ortmodule's figure, then eager's{}.

| Workload | Launches | Share of eager's | Host waits | GB moved |
|---|--:|--:|--:|--:|"""


def print_row(workload: str, sides: list[Counts]) -> None:
    launches = [counts.launches.total() for counts in sides]
    waits = [counts.waits.total() for counts in sides]
    moved = [f"{counts.moved.total() / 1e9:.3g}" for counts in sides]
    cells = [f"`{workload}`"], launches, [f"{launches[0] / launches[1]:.2f}"], waits, moved
    print(f"| {' | '.join(' / '.join(map(str, cell)) for cell in cells)} |", flush=True)


def print_kernels(sides: list[Counts]) -> None:
    print(f"\n{'launches':>{7 * len(sides)}}{'MB':>{9 * len(sides)}}")
    for name, _ in sum((counts.launches for counts in sides[1:]), sides[0].launches).most_common():
        launches = "".join(f"{counts.launches[name]:7}" for counts in sides)
        print(f"{launches}{''.join(f'{counts.moved[name] / 1e6:9.1f}' for counts in sides)}  {name[:80]}")
    print(f"host waits: {' / '.join(str(dict(counts.waits)) for counts in sides)}\n")


def count(workload: str, args: argparse.Namespace) -> list[str]:
    with pretended_gpu() as gpu:
        work = steps.large_loss(gpu) if workload == LARGE_LOSS else steps.on_gpu(gpu, workload, args.depth)
        eager = steps.count(gpu, work, work.model, args.batches - 1)
        ours = steps.count_ours(gpu, work, args.batches)
        sides = [ours.counts, eager, *([steps.count_inductor(gpu, work, args.batches)] if args.inductor else [])]
    print_row(workload, sides)
    if args.kernels:
        print_kernels(sides)
    if args.programs:
        print(*ours.programs, sep="\n")
    on_cpu = steps.gaps_on_cpu(workload, args.depth) if ours.gaps else []
    return broken_budgets(workload, ours, eager) + [f"only on a GPU: {gap}" for gap in ours.gaps if gap not in on_cpu]


def compare_values() -> None:
    from .values import ROUNDINGS, compare_step

    for name in ("bert", "llama"):
        for autocast in ROUNDINGS:
            launches = compare_step(name, autocast)
            print(f"A small {name} in {autocast or 'float32'} agrees with eager; interpreted launches: {launches}")


def compile_for(name: str) -> None:
    """Every Triton kernel of a BERT's and a Llama's step, at their real widths."""
    with pretended_gpu(COMPILED[name], compiles=True) as gpu:
        for workload in ("bert_classify", "llama_sft"):
            work = steps.on_gpu(gpu, workload, depth=1)
            steps.count(gpu, work, steps.wrap(work.model), 0)
    shared = max(kernel.metadata.shared for kernel in gpu.compiled.values())
    print(f"{len(gpu.compiled)} kernels compile for {name}, with at most {shared // 1024} KB of shared memory.")


def rehearse(part: str, args: argparse.Namespace) -> list[str]:
    if part in COUNTED:
        return count(part, args)
    if len(args.parts) > 1:  # kernels remember their device and their binaries
        return ["it failed"] if subprocess.run([sys.executable, "-m", __package__, part], cwd=ROOT).returncode else []
    compare_values() if part == "values" else compile_for(part)
    return []


def main() -> None:
    parts = [*COUNTED, "values", *COMPILED]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--depth", type=int, help="the number of repeated blocks; budgets are meant for the default")
    parser.add_argument("--batches", type=int, default=1, help="of different sizes, that run before the counted step")
    parser.add_argument("--inductor", action="store_true", help="count torch.compile too, which is slow")
    parser.add_argument("--kernels", action="store_true", help="list launches and bytes by kernel")
    parser.add_argument("--programs", action="store_true", help="print the programs that ran")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}; there are {', '.join(parts)}")
    if counts := not set(args.parts).isdisjoint(COUNTED):
        print(HEADER.format(", then Inductor's" * args.inductor))
    failures = []
    for part in args.parts:
        try:
            failures += [f"{part}: {reason}" for reason in rehearse(part, args)]
        except Exception as error:
            traceback.print_exc(limit=-6)
            failures.append(f"{part}: it raised {error!r:.200}")
    if failures or counts:
        print("", *failures or ["Every budget is kept."], sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
