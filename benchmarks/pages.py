"""The results of `compare.py` as tables and a chart. Each table replaces the block of its name in the pages."""

import re
import statistics
from pathlib import Path

from matplotlib.figure import Figure
from runs import RUNS

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")
MISSING = "not measured"

KINDS = {
    "Transformers on padded text": (
        *("bert_classify", "bert_mlm", "llama_sft", "llama_lora"),
        *("t5", "embedder", "dpo", "mixtral"),
    ),
    "Transformers on packed text, images and sound": ("gpt2", "vit", "swin", "whisper"),
    "Convolutional networks": ("resnet", "efficientnet", "convnext", "unet"),
    "Recurrent and state-space models": ("lstm", "mamba"),
}
MODELS = tuple(model for models in KINDS.values() for model in models)
APART = ("long_attention", "tiny_mlp")  # written to show one kernel, and the cost of a call
SAMPLE = ("bert_classify", "llama_sft", "gpt2", "vit")
SOURCES = {"no-products": "Products", "no-fusion": "Fusion", "no-attention": "Attention", "no-packing": "Packing"}
OWN_LOSS = ("embedder", "dpo")
VARIANTS = {"ortmodule-zeros": "`zero_padding=True`", "ortmodule-function": "The loss in an `ORTFunction`"}
RATIO = "{:.2f}\N{MULTIPLICATION SIGN}"


class Column(dict):
    """One figure of each model that has it. `failures` says what became of others."""

    def __init__(self, results, part, rival, field="speedup", form=RATIO):
        found = {model: row[rival] for model, row in results.get(part, {}).items() if rival in row}
        super().__init__({model: own[field] for model, own in found.items() if field in own})
        self.form = form
        self.failures = {
            model: f"over {own['limit']:.0f} s" if "limit" in own else "failed"
            for model, own in found.items()
            if "error" in own
        }

    def over(self, divisors, form=RATIO):
        """Divides each figure by the model's own divisor."""
        quotients = {model: self[model] / divisors[model] for model in self if divisors.get(model, 0) > 0}
        self.clear()
        self.update(quotients)
        self.form = form
        return self

    def cell(self, model):
        return self.form.format(self[model]) if model in self else self.failures.get(model, MISSING)

    def mean(self, models):
        if not (figures := [self[model] for model in models if self.get(model, 0) > 0]):
            return MISSING
        mean = self.form.format(statistics.geometric_mean(figures))
        return mean if len(figures) == len(models) else f"{mean} ({len(figures)} of {len(models)})"

    def extreme(self, pick):
        model = pick((model for model in MODELS if model in self), key=self.get, default=None)
        return f"{self.cell(model)} `{model}`" if model else MISSING


def table(heads, rows):
    lines = [heads, ["---", *["--:"] * (len(heads) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def by_model(columns, models=MODELS, apart=APART):
    def row(model):
        return [f"`{model}`", *(column.cell(model) for column in columns.values())]

    if not any(column or column.failures for column in columns.values()):
        return f"{MISSING.capitalize()}."
    means = ["**Geometric mean**", *(f"**{column.mean(models)}**" for column in columns.values())]
    return table(["Model", *columns], [*map(row, models), means, *map(row, apart)])


def rivals(results):
    return {"ortmodule": Column(results, "speed", "ortmodule"), "torch.compile": Column(results, "compile", "compile")}


def memory_of(results, part, rival):
    return Column(results, part, rival, "mb").over(Column(results, "memory", "eager", "mb"))


def headline(results):
    ours, theirs = both = rivals(results).values()
    rows = [[f"**Geometric mean of {len(MODELS)} models**", *(f"**{each.mean(MODELS)}**" for each in both)]]
    if 0 < len(shared := [model for model in MODELS if model in theirs]) < len(MODELS):
        rows.append([f"The {len(shared)} that torch.compile was measured on", ours.mean(shared), theirs.mean(shared)])
    rows += [[title, *(each.extreme(pick) for each in both)] for title, pick in [("Lowest", min), ("Highest", max)]]
    rows += [[kind, *(each.mean(models) for each in both)] for kind, models in KINDS.items()]
    return f"On {results['machine']}:\n\n" + table(["Forward and backward over eager, float32", *rivals(results)], rows)


def speed(results):
    columns = {"Eager step, ms": Column(results, "speed", "eager", "ms", "{:.4g}"), **rivals(results)}
    peak = max(Column(results, "speed", "ortmodule", "peak_gflops").values(), default=0)
    columns["Share of peak"] = Column(results, "speed", "ortmodule", "gflops").over(
        dict.fromkeys(MODELS + APART, peak), "{:.0%}"
    )
    columns["ortmodule, bfloat16"] = Column(results, "bfloat16", "ortmodule")
    if release := Column(results, "release", "ortmodule"):
        columns["The last release"] = release
    rate = f" The peak is {peak:.0f} GFLOP/s." * bool(peak)
    return f"On {results['machine']}.{rate}\n\n{by_model(columns)}"


def whole_runs(results):
    starts = [Column(results, "runs", name, "seconds", "{:.0f} s") for name in ("eager", "first", "second")]
    rows = []
    for job, run in RUNS.items():
        eager, ours = (results.get("runs", {}).get(job, {}).get(name, {}) for name in ("eager", "first"))
        title, step, loss = run.title, MISSING, MISSING
        if "steps" in eager and "steps" in ours:
            title += f", {len(ours['steps'])} steps, {'bfloat16' if ours['bf16'] else 'float32'}"
            step = RATIO.format(statistics.median(a / b for a, b in zip(eager["steps"], ours["steps"])))
            loss = f"{eager['loss']:.3f}, {ours['loss']:.3f}"
        rows.append([title, *(column.cell(job) for column in starts), step, loss])
    heads = ["Whole run", "Eager", "First start", "Second start", "Median step", "Mean loss: eager, ours"]
    return table(heads, rows)


def warm_up(results):
    sides = {
        "ortmodule, first start": ("speed", "ortmodule"),
        "Second start": ("restart", "ortmodule"),
        "torch.compile": ("compile", "compile"),
    }
    return by_model({title: Column(results, *side, "warm_up", "{:.1f} s") for title, side in sides.items()})


def gain(results):
    columns = {title: Column(results, "gain", rival) for rival, title in SOURCES.items()}
    return by_model(columns, SAMPLE, apart=())


def settings(results):
    columns = {"Wrapped": Column(results, "speed", "ortmodule")}
    columns |= {title: Column(results, "settings", rival) for rival, title in VARIANTS.items()}
    return by_model(columns, OWN_LOSS, apart=())


def memory(results):
    columns = {"Eager, MiB": Column(results, "memory", "eager", "mb", "{:.0f}")}
    columns["ortmodule"] = memory_of(results, "memory", "ortmodule")
    columns["With both settings"] = memory_of(results, "recompute", "ortmodule-least")
    return by_model(columns, apart=APART[:1])


def blocks(results):
    return {make.__name__: make(results) for make in (headline, whole_runs, speed, gain, settings, warm_up, memory)}


def write(results, pages=PAGES):
    made = blocks(results)
    for page in pages:
        block = r"(?s)(<!-- benchmark: (\w+) -->\n).*?(<!-- end -->)"
        page.write_text(re.sub(block, lambda found: f"{found[1]}\n{made[found[2]]}\n\n{found[3]}", page.read_text()))


def chart(results, path):
    columns = rivals(results)
    models = sorted(MODELS, key=lambda model: -columns["ortmodule"].get(model, 0))
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    for offset, (label, column), color in zip((-0.2, 0.2), columns.items(), ("#1f6fd0", "#a0a7b0")):
        places = [place + offset for place in range(len(models))]
        bars = axes.bar(places, [column.get(model, 0) for model in models], 0.4, label=label, color=color)
        labels = [f"{column[model]:.2f}" if model in column else column.cell(model) for model in models]
        axes.bar_label(bars, labels, padding=2, fontsize=7, rotation=90)
    axes.set_xticks(range(len(models)), models, rotation=40, ha="right")
    axes.axhline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(ylabel="step speed over eager, float32")
    axes.margins(x=0.01, y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(path, dpi=100)
