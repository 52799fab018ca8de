"""Times the steps of examples/trl_sft.py, optimizer included, in eager and wrapped, and compares the loss curves."""

import argparse
import itertools
import runpy
import statistics
import tempfile
import time
from pathlib import Path

import transformers

import ortmodule

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "trl_sft.py"))
WARM_UP = 3  # steps, in which the graphs for any length are compiled


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_train_begin(self, *args, **kwargs):
        self.times.append(time.perf_counter())

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:  # which has been read, so a GPU is done too
            self.times.append(time.perf_counter())


def train(model, steps, **options):
    """Each step's seconds and loss."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        trainer = EXAMPLE["make_trainer"](model, folder, max_steps=steps, **quiet, **options)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(clock := Clock())
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return [end - start for start, end in itertools.pairwise(clock.times)], losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--float32", action="store_true", help="without TRL's default of bfloat16 autocast")
    args = parser.parse_args()
    if args.steps <= WARM_UP:
        parser.error(f"the first {WARM_UP} steps are not timed")
    eager_seconds, eager_losses = train(EXAMPLE["load_model"](), args.steps, bf16=not args.float32)
    seconds, losses = train(model := ortmodule.ORTModule(EXAMPLE["load_model"]()), args.steps, bf16=not args.float32)
    print(ortmodule.explain(model))
    print("step   eager s  wrapped s   eager loss  wrapped loss")
    for step, row in enumerate(zip(eager_seconds, seconds, eager_losses, losses, strict=True), start=1):
        print("{:4} {:9.2f} {:10.2f} {:12.4f} {:13.4f}".format(step, *row))
    speed = statistics.median(a / b for a, b in zip(eager_seconds[WARM_UP:], seconds[WARM_UP:]))
    gap = max(abs(a - b) for a, b in zip(eager_losses, losses))
    print(f"{speed:.2f} times as fast as eager in the median step; the losses differ by {gap:.4f} at most")
