"""Serves a table of made-up modules to `import`, inside the real onnxruntime if there is one."""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Table = Mapping[str, Mapping[str, Any]]  # the members of each module; `__class__` and `__getattr__` may be among them


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, modules: Table) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin="ortmodule.legacy", is_package=True) if name in self._modules else None

    def exec_module(self, module: ModuleType) -> None:
        members = dict(self._modules[module.__name__])
        kind = members.pop("__class__", ModuleType)
        vars(module).update(members)
        module.__class__ = kind
        for name in self._modules:  # scripts reach submodules as attributes, without importing them
            if name.rpartition(".")[0] == module.__name__:
                importlib.import_module(name)


def _has_onnxruntime() -> bool:
    try:
        return importlib.util.find_spec("onnxruntime") is not None
    except ImportError:
        return False


def install(modules: Table) -> None:
    loaded = sys.modules.get("onnxruntime.training") or sys.modules.get("torch_ort")
    if loaded is not None:
        raise ImportError(f"{loaded.__name__} is loaded already; import ortmodule.legacy before it, or uninstall it")
    if _has_onnxruntime():
        modules = {name: members for name, members in modules.items() if name != "onnxruntime"}
    else:
        sys.modules.pop("onnxruntime", None)  # an entry of None would hide the stand-in too
    sys.meta_path.insert(0, _Importer(modules))
    if "onnxruntime" in sys.modules:
        importlib.import_module("onnxruntime.training")
