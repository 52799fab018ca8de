"""A copy of a model that shares nothing with it.

`deepcopy` keeps functions as they are. A replaced `forward` mostly closes over the one that it replaced, so its copy
would go on training the original.
"""

import copy
import functools
import inspect
import types
from typing import Any

from torch import Tensor, nn

from ortmodule.fallback import is_ours
from ortmodule.session.members import replaced_forward


def independent_copy(model: nn.Module) -> nn.Module:
    copies: dict[int, Any] = {}
    twin = copy.deepcopy(model, copies)
    for part in twin.modules():
        if "forward" in vars(part):
            vars(part)["forward"] = _rebound(vars(part)["forward"], copies)
        if forward := replaced_forward(part):
            part.forward = _rebound(forward, copies)
    return twin


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    """`value`, with the copies in place of the modules and tensors that it refers to."""
    if isinstance(value, nn.Module | Tensor):
        return copies.get(id(value), value)
    if isinstance(value, functools.partial):
        keywords = {name: _rebound(each, copies) for name, each in value.keywords.items()}
        return functools.partial(_rebound(value.func, copies), *(_rebound(x, copies) for x in value.args), **keywords)
    if inspect.ismethod(value):
        owner = _rebound(value.__self__, copies)
        patch = getattr(value.__func__, "patch", None)  # an earlier replacement, as it was read from the wrapper
        if patch is not None and patch.function is value.__func__:
            return _rebound(patch.target, copies)
        return types.MethodType(_rebound(value.__func__, copies), owner)
    if inspect.isfunction(value) and not is_ours(value.__code__.co_filename):
        return _rebound_function(value, copies)
    return value


def _rebound_function(function: types.FunctionType, copies: dict[int, Any]) -> Any:
    if copies.get(id(function), function) is not function:
        return copies[id(function)]
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    scope = dict(function.__globals__)
    new = copies[id(function)] = types.FunctionType(function.__code__, scope, None, None, cells)
    for cell, old in zip(cells, function.__closure__ or ()):
        if old != types.CellType():
            cell.cell_contents = _rebound(old.cell_contents, copies)
    # Of other files' functions, only the closure is followed.
    for name in scope.keys() & set(function.__code__.co_names):
        if not inspect.isfunction(scope[name]) or scope[name].__globals__ is function.__globals__:
            scope[name] = _rebound(scope[name], copies)
    new.__defaults__ = tuple(_rebound(each, copies) for each in function.__defaults__ or ())
    new.__kwdefaults__ = {name: _rebound(each, copies) for name, each in (function.__kwdefaults__ or {}).items()}
    return functools.update_wrapper(new, function)
