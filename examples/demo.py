"""Fine-tune distilgpt2 twice on the same batches, in eager and wrapped, and plot both loss curves."""

import argparse
import copy
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from matplotlib.figure import Figure

from ortmodule import ORTModule

MODEL = "distilbert/distilgpt2"
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}  # so that the two curves can be compared
ROWS, LENGTH = 4, 128


def load(text: str) -> tuple[torch.nn.Module, torch.Tensor]:
    print(f"Loading {MODEL}", flush=True)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False, **NO_DROPOUT)
        tokens = tokenizer(text, verbose=False)["input_ids"]
    except Exception as error:  # each HTTP client has its own kinds
        print(f"No model hub in reach ({type(error).__name__}): starting from random weights, with bytes as tokens")
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False, **NO_DROPOUT))
        tokens = list(text.encode())
    if len(tokens) < LENGTH:
        sys.exit(f"The text has {len(tokens)} tokens, and the demo needs at least {LENGTH}.")
    model.loss_type = "ForCausalLM"
    return model.train(), torch.tensor(tokens)


def read(path: Path | None) -> str:
    try:
        return path.read_text("utf-8-sig", errors="replace") if path else "\n".join(topics.values())
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}")


def plot(losses: dict[str, list[float]], seconds: dict[str, float], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, curve), style in zip(losses.items(), ("o-", "x--")):
        axes.plot(range(1, len(curve) + 1), curve, style, label=f"{name}, {seconds[name]:.2f} s a step")
    axes.set(xlabel="step", ylabel="loss", title="Fine-tuning distilgpt2")
    axes.legend()
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file; by default Python's own help topics")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[1] / "demo_loss.png")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")

    torch.manual_seed(0)
    model, tokens = load(read(args.text))
    models = {"eager": model, "ortmodule": ORTModule(copy.deepcopy(model))}
    optimizers = {name: torch.optim.AdamW(own.parameters(), lr=1e-4, fused=True) for name, own in models.items()}
    losses: dict[str, list[float]] = {name: [] for name in models}
    times: dict[str, list[float]] = {name: [] for name in models}
    for step in range(args.steps):
        batch = tokens[torch.randint(len(tokens) - LENGTH + 1, (ROWS, 1)) + torch.arange(LENGTH)]
        for name, own in models.items():
            start = time.perf_counter()
            loss = own(input_ids=batch, labels=batch).loss
            loss.backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            times[name].append(time.perf_counter() - start)
            losses[name].append(loss.item())
        both = "   ".join(f"{name}: loss {losses[name][-1]:.4f} in {times[name][-1]:5.2f} s" for name in models)
        print(f"step {step + 1:2}/{args.steps}   {both}", flush=True)

    seconds = {name: statistics.median(own[1:]) for name, own in times.items()}
    plot(losses, seconds, args.plot)
    print(f"\nMedian step, optimizer included: eager {seconds['eager']:.2f} s, ortmodule {seconds['ortmodule']:.2f} s")
    print(f"That is {seconds['eager'] / seconds['ortmodule']:.2f} times as fast. The loss curves are in {args.plot}")


if __name__ == "__main__":
    main()
