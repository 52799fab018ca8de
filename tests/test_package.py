"""The wheel, and the directions in which the three packages import."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    "ortmodule": ROOT / "ortmodule",
    "graph_transformers": ROOT / "graph_transformers",
    "ortmodule_kernels": ROOT / "kernels" / "ortmodule_kernels",
}


def imports_of(folder):
    nodes = [node for file in folder.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("graph_transformers", {"torch", "ortmodule", "ortmodule_kernels"}),
        ("ortmodule_kernels", {"onnx", "onnx_ir", "ortmodule", "graph_transformers"}),
        ("ortmodule", {"transformers"}),
    ],
)
def test_import_directions(package, forbidden):
    assert not imports_of(SOURCES[package]) & forbidden


def test_private_torch_modules_are_used_in_one_folder():
    files = [file for folder in SOURCES.values() for file in folder.rglob("*.py")]
    users = {
        file.parent for file in files if re.search(r"\btorch\.(\w+\.)*_(C|dynamo|inductor|pytree)\b", file.read_text())
    }
    assert users == {ROOT / "ortmodule" / "capture"}


def test_private_torch_names_are_looked_up_and_never_imported():
    """So that a torch that lacks one costs a feature, and not `import ortmodule`."""
    found = []
    for file in SOURCES["ortmodule"].rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            names = [f"{node.module}.{alias.name}" for alias in node.names] if isinstance(node, ast.ImportFrom) else []
            names += [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            found += [(file.name, name) for name in names if re.match(r"torch(?!\.ops)(\.\w+)*\._[^_]", name)]
    assert not found


def test_wheel_is_whole_and_runs_outside_the_checkout(tmp_path):
    tree = tmp_path / "tree"
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests"))
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, tree], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    for name, folder in SOURCES.items():
        files = [file for file in folder.rglob("*.*") if file.is_file() and "__pycache__" not in file.parts]
        assert not [file for file in files if not (tmp_path / "site" / name / file.relative_to(folder)).exists()]

    script = """if True:
        import sys, torch
        model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), torch.randn(3, 4)
        found, expected = torch.compile(model, backend="ortmodule")(x), model(x)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), model[0].weight) for y in (found, expected)))
        print(sys.modules["ortmodule"].__file__, found.grad_fn.name())
    """
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert output.startswith(str(tmp_path / "site")) and "Gelu" not in output
