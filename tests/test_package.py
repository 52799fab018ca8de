"""The wheel, and the directions in which the three packages import."""

import ast
import graphlib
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


# A level imports only itself and earlier ones. Folders that share a level never import each other, but for the last.
LEVELS = [
    ["options", "fallback"],
    ["settings"],
    ["private"],
    ["graph"],
    ["operators"],
    ["capture", "compiler", "executor"],
    ["reports"],
    ["store"],
    ["session"],
    ["function"],
    ["wrapper", "backend"],
    ["verification"],
    ["interchange", "optim"],
    ["amp"],
    ["__init__"],
    ["legacy", "__main__"],
]
COMPILER_LEVELS = [
    ["driver", "flow", "markers", "windows"],
    ["fusion"],
    ["forward", "packing", "training", "ranges"],
    ["precompile"],
    ["pipeline"],
]


def import_graph(root, package):
    """From each module to those of the package that it imports, wherever in the file."""
    files = {".".join(file.relative_to(root).with_suffix("").parts): file for file in root.rglob("*.py")}

    def module_of(name):
        name = name.removeprefix(package).lstrip(".")
        found = next((each for each in (name, f"{name}.__init__".lstrip(".")) if each in files), None)
        return found or module_of(name.rpartition(".")[0])

    def imported(module, node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        base = [package, *module.split(".")[: -node.level]] if node.level else []
        return [".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names]

    return {
        module: {
            module_of(name)
            for node in ast.walk(ast.parse(file.read_text()))
            if isinstance(node, ast.Import | ast.ImportFrom)
            for name in imported(module, node)
            if name.partition(".")[0] == package
        }
        for module, file in files.items()
    }


def upward_imports(graph, levels, inside=""):
    level = {name: index for index, names in enumerate(levels) for name in names}
    parts = {name: name.removeprefix(inside).partition(".")[0] for name in graph if name.startswith(inside)}
    edges = [(a, b) for a in parts for b in graph[a] if b in parts and parts[a] != parts[b]]
    return [(a, b) for a, b in edges if level[parts[b]] >= level[parts[a]]]


@pytest.mark.parametrize("package", SOURCES)
def test_no_import_goes_in_a_circle(package):
    graphlib.TopologicalSorter(import_graph(SOURCES[package], package)).prepare()


def test_no_import_goes_upward():
    graph = import_graph(SOURCES["ortmodule"], "ortmodule")
    assert not upward_imports(graph, LEVELS) + upward_imports(graph, COMPILER_LEVELS, inside="compiler.")


def test_an_import_inside_a_function_counts(tmp_path):
    (tmp_path / "options.py").write_text("def late():\n    from ortmodule import wrapper\n")
    (tmp_path / "wrapper.py").write_text("from .options import late\n")
    graph = import_graph(tmp_path, "ortmodule")
    assert upward_imports(graph, LEVELS) == [("options", "wrapper")]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


def test_private_torch_apis_are_used_in_one_folder():
    """Beside named tuples' own, there remain what a subclass inherits from `nn.Module`, `Optimizer` or `GradScaler`."""
    inherited = {"_modules", "_parameters", "_buffers", "_call_impl", "_forward_hooks", "_forward_pre_hooks"}
    inherited |= {"_replace", "_fields", "_getframe", "_replicate_for_data_parallel", "_unscale_grads_"}
    files = [file for file in SOURCES["ortmodule"].rglob("*.py") if "private" not in file.relative_to(ROOT).parts]
    found = []
    for file in files:
        nodes = list(ast.walk(ast.parse(file.read_text())))
        own = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        for node in nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("private", "optional"):
                found.append((file.name, ast.unparse(node)))
            is_private = isinstance(node, ast.Attribute) and re.match("_(?!_|ortmodule)", node.attr)
            if is_private and node.attr not in own | inherited and not ast.unparse(node.value).endswith("aten"):
                found.append((file.name, ast.unparse(node)))
    assert not found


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
