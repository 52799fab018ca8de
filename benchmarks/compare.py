#!/usr/bin/env python3
"""Eager, torch.compile and ortmodule on every workload: tables on the terminal, and a chart.

Each workload and precision is one run of `measure.py speed`, in a process of its own with empty caches. A second
process then starts ortmodule from the cache that the first one filled. Workloads with padding or ignored labels are
also measured on batches without any, where there is less to skip.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from workloads import WORKLOADS

HERE = Path(__file__).parent
LABELS = {"compile": "torch.compile", "ortmodule": "ortmodule"}
PADDED = ("bert_classify", "bert_mlm", "llama_sft", "llama_lora", "t5")


def measure(workload, options):
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        env = {**os.environ, "ORTMODULE_CACHE_DIR": ours, "TORCHINDUCTOR_CACHE_DIR": theirs}

        def run(what, wrappers, *more):
            command = [sys.executable, str(HERE / "measure.py"), what, workload, "--with", wrappers, *options, *more]
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            if not done.stdout.rstrip().endswith("}"):  # a row with an error in it is shown as failed
                sys.exit(f"{workload} failed:\n{done.stderr[-2000:]}")
            return json.loads(done.stdout.splitlines()[-1])

        # ortmodule goes first, so that whatever the two share is warm for its rival and not for itself.
        row = run("speed", "eager,ortmodule,compile")
        again = (run("speed", "ortmodule", "--dense") if workload in PADDED else run("start", "ortmodule"))["ortmodule"]
        row["ortmodule"]["warm_cache"] = again.get("warm_up")
        row["ortmodule"]["dense"] = (again if workload in PADDED else row["ortmodule"]).get("speedup")
    return row


def figure_of(row, wrapper, field, form="{:.2f}"):
    value = row[wrapper].get(field)
    return "failed" if value is None else form.format(value)


def mean_speedup(rows, wrapper, field="speedup"):
    return statistics.geometric_mean([row[wrapper][field] for row in rows if row[wrapper].get(field)] or [1])


def table(rows):
    lines = [
        "| Model | Eager step, ms | torch.compile | ortmodule | The same, no padding | Share of peak | "
        "Warm-up, torch.compile | Warm-up, ortmodule | The same, cached |",
        "|---|--:|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for row in rows:
        cells = [f"`{row['workload']}`", figure_of(row, "eager", "ms", "{:.4g}")]
        cells += [figure_of(row, wrapper, "speedup") for wrapper in LABELS]
        cells += [figure_of(row, "ortmodule", "dense"), figure_of(row, "ortmodule", "share_of_peak", "{:.0%}")]
        cells += [figure_of(row, wrapper, "warm_up", "{:.1f} s") for wrapper in LABELS]
        lines.append(f"| {' | '.join([*cells, figure_of(row, 'ortmodule', 'warm_cache', '{:.1f} s')])} |")
    means = " | ".join(f"**{mean_speedup(rows, wrapper):.2f}**" for wrapper in LABELS)
    means += f" | **{mean_speedup(rows, 'ortmodule', 'dense'):.2f}**"
    return "\n".join([*lines, f"| Geometric mean | | {means} | | | | |"])


def chart(results, path):
    figure = Figure(figsize=(5.5 * len(results), 4.6), layout="constrained")
    for axes, (precision, rows) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items()):
        for offset, (wrapper, label), color in zip((-0.2, 0.2), LABELS.items(), ("#a0a7b0", "#1f6fd0")):
            speedups = [row[wrapper].get("speedup", 0) for row in rows] + [mean_speedup(rows, wrapper)]
            bars = axes.barh([i + offset for i in range(len(speedups))], speedups, 0.4, label=label, color=color)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.set_yticks(range(len(rows) + 1), [*(row["workload"] for row in rows), "geometric mean"])
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=precision, xlabel="step speed over eager")
        axes.margins(x=0.1)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper right", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--precision", choices=["float32", "bfloat16"], help="by default, both")
    parser.add_argument("--chart", type=Path, help="by default docs/speed.png, when everything is measured")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload {min(unknown)!r}; there are {', '.join(WORKLOADS)}")
    results = {}
    for precision in [args.precision] if args.precision else ["float32", "bfloat16"]:
        for workload in args.workloads:
            row = measure(workload, ["--bf16"] * (precision == "bfloat16"))
            results.setdefault(precision, []).append(row)
            print(precision, json.dumps(row), file=sys.stderr, flush=True)
        print(f"\n{precision}, step speed over eager\n\n{table(results[precision])}\n", flush=True)
    if args.chart or (not args.precision and args.workloads == list(WORKLOADS)):
        chart(results, args.chart or HERE.parent / "docs" / "speed.png")


if __name__ == "__main__":
    main()
