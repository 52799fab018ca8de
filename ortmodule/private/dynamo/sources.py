"""From the code that runs to its syntax tree, and back."""

import __future__

import ast
import dis
import functools
import inspect
import linecache
import types
import warnings
from collections.abc import Iterator
from typing import Any

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def definition_of(code: types.CodeType) -> ast.FunctionDef | None:
    """None without source, or if the source has been edited since: it must compile to this very code."""
    module = _parsed("".join(linecache.getlines(code.co_filename)))
    if module is None or code.co_flags & _SUSPENDS:
        return None
    line = code.co_firstlineno
    tops = [top for top in module.body if _first_line(top) <= line <= (top.end_lineno or 0)]
    found = [
        node
        for top in tops
        for node in ast.walk(top)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and (getattr(node, "name", "<lambda>"), _first_line(node)) == (code.co_name, line)
    ]
    # A notebook compiles each statement of a cell alone, which gives other bytecode.
    if len(found) != 1 or not any(code in nested(_compile(body, code)) for body in (tops, module.body)):
        return None
    if isinstance(node := found[0], ast.FunctionDef):
        return node
    function: Any = ast.copy_location(ast.parse("def function(): pass").body[0], node)
    function.args, function.body = node.args, [ast.copy_location(ast.Return(node.body), node.body)]
    return function


def compile_in_place_of(code: types.CodeType, function: ast.FunctionDef) -> types.CodeType | None:
    """Code that can run on a frame that was made for `code`: the same arguments and closure, and no fewer slots."""
    outer: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass").body[0]
    spare = ", ".join(f"_spare_{index}_" for index in range(len(code.co_varnames + code.co_cellvars)))
    function.body.insert(0, ast.increment_lineno(ast.parse(f"for [{spare}] in (): pass"), function.lineno - 1).body[0])
    outer.body = [function]
    if function.name not in code.co_freevars:  # a call of the function's own name goes to the global
        outer.body.insert(0, ast.parse(f"global {function.name}").body[0])
    _, _, *inner = nested(_compile([outer], code))
    made = next(each for each in inner if (each.co_name, each.co_firstlineno) == (function.name, _first_line(function)))
    return made.replace(co_name=code.co_name) if made.co_freevars == code.co_freevars else None


def locals_of(code: types.CodeType) -> set[str]:
    """From Python 3.12, the variables of comprehensions are listed too, and may have the name of a global."""
    instructions = [each for inner in nested(code) for each in dis.get_instructions(inner)]
    outer = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}.union(code.co_freevars)
    return {name for name in {*code.co_varnames, *code.co_cellvars} - outer if name.isidentifier()}


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        yield from nested(constant) if isinstance(constant, types.CodeType) else ()


def _first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


@functools.lru_cache(8)
def _parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except SyntaxError:
        return None


def _compile(body: list[ast.stmt], like: types.CodeType) -> types.CodeType:
    flags = like.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):
        return compile(ast.Module(body, []), like.co_filename, "exec", flags, dont_inherit=True)
