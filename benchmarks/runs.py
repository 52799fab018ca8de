"""Whole runs of the examples, by the clock: `runs.py JOB eager|ortmodule [--steps N] [--bf16]` is one such process."""

import argparse
import itertools
import json
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import transformers

EXAMPLES = Path(__file__).parents[1] / "examples"


class Run(NamedTuple):
    title: str
    example: str
    steps: int
    bf16: bool  # where the CPU has it


RUNS = {
    "distilbert": Run("DistilBERT, `Trainer`", "trainer_classify.py", 40, bf16=False),
    "smollm2": Run("SmolLM2-135M, TRL's `SFTTrainer`", "trl_sft.py", 20, bf16=True),
}


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_train_begin(self, *args, **kwargs):
        self.times.append(time.perf_counter())

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:  # which has been read, so a GPU is done too
            self.times.append(time.perf_counter())


def example_of(job):
    return runpy.run_path(str(EXAMPLES / RUNS[job].example))


def train(job, wrapped, steps, bf16):
    transformers.set_seed(0)
    example = example_of(job)
    model = example["ORTModule"](example["load_model"]()) if wrapped else example["load_model"]()
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        trainer = example["make_trainer"](model, folder, max_steps=steps, bf16=bf16, **quiet)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(clock := Clock())
        loss = trainer.train().training_loss
    return {"steps": [round(end - start, 3) for start, end in itertools.pairwise(clock.times)], "loss": loss}


def whole_run(job, names, options):
    """Times a process for `eager`, or for the `first` or `second` start of ortmodule. Downloading is left out."""
    (name,), model, bf16 = names, example_of(job)["NAME"], options.bf16 and RUNS[job].bf16
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for loader in transformers.AutoTokenizer, transformers.AutoModel:
        loader.from_pretrained(model)
    command = [sys.executable, __file__, job, "eager" if name == "eager" else "ortmodule", *["--bf16"] * bf16]
    start = time.perf_counter()
    done = subprocess.run([*command, "--steps", str(options.steps or RUNS[job].steps)], capture_output=True, text=True)
    seconds = round(time.perf_counter() - start, 1)
    if done.returncode:
        return {name: {"error": done.stderr.strip()[-200:]}}
    return {name: {"seconds": seconds, "bf16": bf16, **json.loads(done.stdout.splitlines()[-1])}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=RUNS)
    parser.add_argument("wrapper", choices=["eager", "ortmodule"])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--bf16", action="store_true", help="run under bfloat16 autocast")
    args = parser.parse_args()
    print(json.dumps(train(args.job, args.wrapper == "ortmodule", args.steps or RUNS[args.job].steps, args.bf16)))
