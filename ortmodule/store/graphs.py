"""A `Compiled` under the digest of the forward graph that it was made from, and each of its ranges beside it."""

import contextlib
import functools
import hashlib
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

import graph_transformers
import ortmodule_kernels
from graph_transformers.predicates import FUNCTIONS
from ortmodule.compiler.forward.user_rules import has_optimizers
from ortmodule.graph import serialization
from ortmodule.graph.compiled import Boundary, Compiled, Cut, Lowered
from ortmodule.operators import contests
from ortmodule.settings import Settings
from ortmodule_kernels import cache, toolchain
from ortmodule_kernels.generated import can_compile

_log = logging.getLogger("ortmodule.store")
_PACKAGES = [Path(__file__).parents[1], *(Path(p.__path__[0]) for p in (graph_transformers, ortmodule_kernels))]
_OURS = ("graph_transformers", "ortmodule", "builtins", "math")
_OF_NO_ACCOUNT = ("rules", "log_level", "cache_dir", "print_memory_stats", "save_onnx_path", "onnx_prefix")


def circumstances(settings: Settings) -> str | None:
    """Whatever a compilation depends on beside the model. None if it is not to be stored, or must be seen to happen."""
    has_own_predicates = any(f.__module__.partition(".")[0] not in _OURS for f in FUNCTIONS.values())
    if (
        not settings.cache_graphs
        or settings.save_onnx
        or settings.triton_debug
        or has_optimizers()
        or has_own_predicates
    ):
        return None
    chosen = [(name, x) for name, x in vars(settings).items() if name not in _OF_NO_ACCOUNT]
    registered = [(rule.name, rule.text) for rule in settings.rules], sorted(contests.CANDIDATES)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    machine = (
        toolchain.fingerprint(),
        can_compile("cpu"),
        gpus and can_compile("cuda"),
        *map(torch.cuda.get_device_name, gpus),
    )
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return cache.key(_software(), chosen, registered, machine, is_distributed)


@functools.cache
def _software() -> str:
    files = sorted(file for package in _PACKAGES for file in package.rglob("*") if file.suffix in (".py", ".toml"))
    own = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return cache.key(own, sys.version, torch.version.git_version, [each.__version__ for each in (torch, np, onnx, ir)])


def name_for(graph: ir.Graph, boundary: Boundary, circumstances: str | None) -> str:
    return f"{cache.key(circumstances, serialization.digest_of(graph), boundary)}.graph"


def likeness_of(graph: ir.Graph, boundary: Boundary) -> str:
    """Equal for two blocks that do the same on weights of other names."""
    return cache.key(serialization.digest_of(graph, names_inputs=False), boundary)


def obtain(name: str, make: Callable[[], Compiled]) -> tuple[Compiled, bool]:
    """Also says whether it was found."""
    if found := load(name):
        return found, True
    with cache.first_come("graph", name):
        if found := load(name):
            return found, True
        compiled = make()
        with _optional(name):
            cache.write(name, data := serialization.dumps(compiled))
            compiled.ranges = _Ranges(name, data)
    return compiled, False


def load(name: str) -> Compiled | None:
    with _optional(name):
        if data := cache.read(name):
            compiled = serialization.loads(data)
            compiled.ranges = _Ranges(name, data)
            return compiled
    return None


class _Ranges(dict[Cut, Lowered]):
    """They name the graph's values, so they belong to these very bytes. Its name stands for the circumstances."""

    def __init__(self, name: str, graph: bytes) -> None:
        self._graph = name, hashlib.sha256(graph).hexdigest()

    def get(self, cut: Cut, default: Any = None) -> Any:
        with _optional(name := self._name_of(cut)):
            if cut not in self and (data := cache.read(name)):
                super().__setitem__(cut, serialization.loads(data))
        return super().get(cut, default)

    def __setitem__(self, cut: Cut, lowered: Lowered) -> None:
        super().__setitem__(cut, lowered)
        with _optional(name := self._name_of(cut)):
            cache.write(name, serialization.dumps(lowered))

    def _name_of(self, cut: Cut) -> str:
        return f"{cache.key(self._graph, cut)}.range"


@contextlib.contextmanager
def _optional(name: str) -> Iterator[None]:
    """The store only ever saves time."""
    try:
        yield
    except Exception as error:
        _log.debug("%s is neither loaded nor stored: %r", name, error)
