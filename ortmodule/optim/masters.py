"""Float32 master weights. Each lies in the state of its 16-bit parameter, and takes that one's place when needed."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

HALVES = (torch.float16, torch.bfloat16)
MASTER = "master_weight"

Pairs = list[tuple[Tensor, Tensor]]  # each master with its 16-bit parameter


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def master_of(half: Tensor, state: dict[str, Any]) -> Tensor:
    """Made on first use, when the rest of the parameter's `state` becomes float32 too."""
    if MASTER not in state:
        state.update({name: _widened(value) for name, value in state.items()})
        set_master(half, state, half)
    return state[MASTER]


def set_master(half: Tensor, state: dict[str, Any], value: Tensor) -> None:
    state[MASTER] = torch.empty_like(half, dtype=torch.float32).copy_(value.detach())


@contextlib.contextmanager
def masters_in_place(optimizer: Optimizer, is_wanted: Callable[[Tensor], bool]) -> Iterator[Pairs]:
    """Meanwhile `optimizer` is one of float32 parameters."""
    pairs: Pairs = []
    try:
        for group in optimizer.param_groups:
            for index, half in enumerate(group["params"]):
                if half.dtype in HALVES and is_wanted(half):
                    state = optimizer.state.pop(half, {})
                    master = group["params"][index] = master_of(half, state).requires_grad_(half.requires_grad)
                    del state[MASTER]
                    optimizer.state[master] = state
                    pairs.append((master, half))
        yield pairs
    finally:
        put_back(optimizer, pairs)


def put_back(optimizer: Optimizer, pairs: Pairs) -> None:
    halves = {id(master): half for master, half in pairs}  # an `id` is quicker to look up than a tensor
    for group in optimizer.param_groups:
        group["params"][:] = map(halves.get, map(id, group["params"]), group["params"])
    for master, half in pairs:
        master.grad, master.requires_grad = None, False
        state = optimizer.state[half] = optimizer.state.pop(master, {})
        state.setdefault(MASTER, master)


def forget_unused_masters(optimizer: Optimizer) -> None:
    """Optimizers take a state that is not empty for one that they have filled."""
    for half in parameters_of(optimizer):
        state = optimizer.state.get(half, {})
        if state.keys() == {MASTER} and torch.equal(state[MASTER], half.float()):
            del optimizer.state[half]


def keep_loaded_state_wide(optimizer: Optimizer) -> None:
    """Torch's `load_state_dict` would round masters and moments to their parameter's 16 bits."""
    optimizer.load_state_dict = functools.partial(_load, weakref.ref(optimizer))  # type: ignore[method-assign]


def _load(reference: Callable[[], Any], state_dict: dict[str, Any]) -> None:
    optimizer = reference()
    # An earlier `state_dict()` shares these dicts, and must keep its masters.
    optimizer.state.update({p: dict(optimizer.state[p]) for p in parameters_of(optimizer) if p in optimizer.state})
    try:
        with masters_in_place(optimizer, lambda half: True) as pairs:
            type(optimizer).load_state_dict(optimizer, state_dict)
            for master, half in pairs:
                if MASTER in (state := optimizer.state.get(master, {})):
                    set_master(half, state, state[MASTER])
    finally:
        forget_unused_masters(optimizer)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value
