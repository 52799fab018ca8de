"""Joins what StatisticsSubscriber wrote in an eager run and in a wrapped one into two files a step, ready for diff."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ortmodule.legacy.subscribers import ORDER_FILE, make_way


def merge(eager: Path, wrapped: Path, output: Path, overwrite: bool = False) -> None:
    """Both files list the tensors in the order of the eager run."""
    orders = sorted(eager.glob(f"step_*/{ORDER_FILE}"))
    if not orders or not wrapped.is_dir():
        raise FileNotFoundError(f"{wrapped if orders else eager} holds no steps of a StatisticsSubscriber")
    if any(folder.resolve().is_relative_to(output.resolve()) for folder in (eager, wrapped)):
        raise ValueError(f"{output} holds the files to merge")
    make_way(output, overwrite, "--overwrite")
    for source, target in (eager, output / "merge_pt"), (wrapped, output / "merge_ort"):
        target.mkdir(parents=True)
        for order in orders:
            files = [source / order.parent.name / name for name in order.read_text("utf-8").splitlines()]
            parts = [file.read_text("utf-8") if file.exists() else f"{file.name}\nmissing\n" for file in files]
            (target / f"{order.parent.name}.txt").write_text("\n".join(parts), "utf-8")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "--pt_dir", "--ort_dir", "--output_dir":
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--overwrite", action="store_true")
    args = parser.parse_args(arguments)
    try:
        merge(args.pt_dir, args.ort_dir, args.output_dir, args.overwrite)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
