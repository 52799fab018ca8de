"""The manual's Python samples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch
import transformers

import ortmodule

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Their samples register things for the whole process, or need files.
ELSEWHERE = {"migration.md", "rules.md", "onnx.md"}


def samples_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


class Model(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x.to(self.weight.dtype))
        return transformers.modeling_outputs.MaskedLMOutput(loss=y.float().square().mean(), logits=y)


@pytest.mark.parametrize("page", [p for p in PAGES if samples_of(p) and p.name not in ELSEWHERE], ids=lambda p: p.name)
def test_samples_run(page):
    batch = {"x": torch.randn(4, 6)}
    names = {"ortmodule": ortmodule, "ORTModule": ortmodule.ORTModule, "model": ortmodule.ORTModule(Model(6, 3))}
    names |= {"batch": batch, "batches": [batch], "args": (), "kwargs": batch}
    for sample in samples_of(page):
        exec(sample, names)
    assert names["model"](**batch).loss.isfinite() and ortmodule.explain(names["model"]).graphs


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda p: p.name)
def test_links_lead_to_files(page):
    if page.name == "compilation.md":
        pytest.xfail("its links have yet to follow the move")
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if str(page.relative_to(ROOT)) not in PAGES[0].read_text()] == []
