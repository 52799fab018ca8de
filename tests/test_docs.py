"""The manual's Python samples run, and its links lead somewhere."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import ortmodule

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SCRIPTS = {page.name: "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)) for page in PAGES}
# These download a model, or change the whole process.
APART = [name for name, text in SCRIPTS.items() if re.search(r"from_pretrained|\.legacy|@register_|init_process", text)]


class Model(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return transformers.modeling_outputs.MaskedLMOutput(loss=y.square().mean(), logits=y)


@pytest.mark.parametrize("page", [name for name, script in SCRIPTS.items() if script and name not in APART])
def test_samples_run(page, tmp_path, monkeypatch):
    """Samples that import torch are a whole program. The others speak of the reader's model and batch."""
    monkeypatch.chdir(tmp_path)
    if "import torch" in SCRIPTS[page]:
        exec(SCRIPTS[page], names := {"__name__": "__main__"})
    else:
        names = {"ortmodule": ortmodule, "ORTModule": ortmodule.ORTModule, "model": ortmodule.ORTModule(Model(6, 3))}
        exec(SCRIPTS[page], names := names | {"batch": {"x": torch.randn(4, 6)}})
        assert names["model"](**names["batch"]).loss.isfinite()
    assert ortmodule.explain(names["model"]).graphs


@pytest.mark.sweep
@pytest.mark.parametrize("page", APART)
def test_samples_run_in_a_process_of_their_own(page, tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "kernels")))}
    (tmp_path / "sample.py").write_text(SCRIPTS[page])
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    launcher = torchrun if "init_process" in SCRIPTS[page] else []
    subprocess.run([sys.executable, *launcher, "sample.py"], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("package", ["ortmodule", "ortmodule.optim", "ortmodule.amp", "graph_transformers"])
def test_the_reference_has_a_docstring_for_each_public_name(package):
    assert f"::: {package}\n" in (ROOT / "docs/reference/api.md").read_text()
    module = importlib.import_module(package)
    for name in module.__all__:
        text = getattr(module, name).__doc__
        assert text and not text.startswith(f"{name}("), name  # a dataclass makes one up


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda p: p.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if str(page.relative_to(ROOT)) not in PAGES[0].read_text()] == []
