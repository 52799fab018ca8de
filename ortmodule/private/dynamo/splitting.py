"""Dynamo cannot resume after a graph break in a loop, a `try` or most `with`s. So such a function is split.

Its control flow becomes a driver, which runs as plain Python. The statements between become inner functions, the
pieces, which share the driver's variables and are captured like any function:

    def forward(self, x):                       def forward(self, x):
        for layer in self.layers:                   for layer in self.layers:
            if x.sum() > 0:                             def forward_2():
                x = layer(x) * 2                            nonlocal x
        return self.head(x)                                 if x.sum() > 0:
                                                                x = layer(x) * 2
                                                        forward_2()
                                                    def forward_4():
                                                        return self.head(x)
                                                    return forward_4()

A loop that holds no known break stays whole in its piece, which is split in turn if it has to be.
"""

import ast
import copy
import itertools
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ortmodule.private.dynamo import sources

_BLOCKS = (ast.For, ast.While, ast.With, ast.Try, ast.TryStar)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_WORK = (ast.Call, ast.BinOp, ast.AugAssign, ast.Subscript, ast.Compare, ast.UnaryOp)
_FRAME_READERS = {"locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe"}


class Splitter:
    def __init__(self) -> None:
        self._pieces: dict[types.CodeType, ast.FunctionDef] = {}

    def split(self, code: types.CodeType, line: int, can_resume: bool) -> types.CodeType | None:
        """The driver that stands in for `code`, whose graph ends at `line`. None if that would gain nothing.

        Where Dynamo `can_resume`, it is left to, unless a block lies ahead: what it resumes has no source to split.
        """
        function = self._pieces.get(code) or sources.definition_of(code)
        if function is None or _FRAME_READERS.intersection(code.co_names) or any(map(_is_mangled, _names(function))):
            return None
        ahead = [node for node in _walk(function.body) if getattr(node, "end_lineno", 0) >= line]
        stuck = any(isinstance(node, _BLOCKS) or _is_closed_comprehension(node) for node in ahead)
        if not stuck and (can_resume or not _is_divisible(function.body)):
            return None
        function = copy.deepcopy(function)
        function.body = [_Portable(code).visit(statement) for statement in function.body]
        cutter = _Cutter(function, code, line, isolates=not can_resume)
        function.body = [*cutter.prologue(), *cutter.block([*function.body, *_final_return(function)])]
        driver = sources.compile_in_place_of(code, function)
        for piece in driver.co_consts if driver else ():
            if isinstance(piece, types.CodeType) and piece.co_name in cutter.pieces:
                self._pieces[piece] = cutter.pieces[piece.co_name]
        return driver


class _Cutter:
    def __init__(self, function: ast.FunctionDef, code: types.CodeType, line: int, isolates: bool) -> None:
        self.pieces: dict[str, ast.FunctionDef] = {}
        self._function, self._code, self._line, self._isolates = function, code, line, isolates
        self._locals = sources.locals_of(code)
        self._parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        declared = {name for node in _walk(function.body) if isinstance(node, ast.Global) for name in node.names}
        self._globals = sorted(declared)
        self._mentions = list(_names(function))

    def prologue(self) -> list[ast.stmt]:
        """A loop that never runs makes the variables the driver's, and leaves them unbound."""
        variables = ", ".join(sorted(self._locals - self._parameters))
        return [*self._declarations(self._code.co_freevars), *_parse(f"for [{variables}] in (): pass", self._function)]

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        run: list[ast.stmt] = []

        def flush() -> None:
            done.extend(self._call(run, "return " if isinstance(run[-1], ast.Return) else "") if run else [])
            run.clear()

        for index, statement in enumerate(statements):
            has_break = statement.lineno <= self._line <= (statement.end_lineno or 0)
            if _is_compound(statement) and has_break and (self._isolates or _has_block(statement)):
                flush()
                done += self._open(statement)
                continue
            if _has_block(statement) and statement.lineno > self._line:
                flush()
            if has_break and self._isolates:
                flush()
            if isinstance(statement, ast.Raise) or not self._can_move(statements[index:]):
                flush()
                done += self._open(statement)
                continue
            run.append(statement)
            if isinstance(statement, ast.Return) or (has_break and self._isolates):
                flush()
        flush()
        return done

    def _can_move(self, rest: Sequence[ast.stmt]) -> bool:
        """Whether the first statement can be in a piece. One that may return can, if its piece always returns."""
        if any(_leaves_loop(rest[0])):
            return False
        if not any(isinstance(node, ast.Return) for node in _walk(rest[:1])):
            return True
        for statement in rest:
            is_cut = statement.lineno <= self._line or (statement is not rest[0] and _has_block(statement))
            if isinstance(statement, ast.Return) and (statement is rest[0] or not is_cut):
                return True
            if is_cut or isinstance(statement, ast.Raise) or any(_leaves_loop(statement)):
                return False
        return False

    def _open(self, statement: Any) -> list[ast.stmt]:
        """The statement stays in the driver, with pieces for its condition and its blocks."""
        before: list[ast.stmt] = []
        if isinstance(statement, ast.If | ast.While) and _has_work([statement.test]):
            *before, call = self._call([ast.copy_location(ast.Return(statement.test), statement.test)], "")
            statement.test = call.value  # type: ignore[attr-defined]
        for owner, field in _blocks_of(statement):
            setattr(owner, field, self.block(getattr(owner, field)))
        return [*before, statement]

    def _call(self, run: Sequence[ast.stmt], prefix: str) -> list[ast.stmt]:
        if not _has_work(run):
            return [each for each in run if not isinstance(each, ast.Nonlocal | ast.Global)] or _parse("pass", run[0])
        name = f"{self._function.name}_{run[0].lineno}"
        while name in self.pieces or name in self._mentions:
            name += "_"
        piece: Any
        piece, call = _parse(f"def {name}(): pass\n{prefix}{name}()", run[0])
        shared = {name for statement in run for name in _names(statement)} - self._temporaries(run)
        piece.body = [*self._declarations(shared & {*self._locals, *self._code.co_freevars}), *run]
        self.pieces[name] = piece
        return [piece, call]

    def _temporaries(self, run: Sequence[ast.stmt]) -> set[str]:
        """Variables that `run` sets before it reads them, and that nothing else knows. They are no graph's outputs."""
        mentions = [name for statement in run for name in _names(statement)]
        assigned: set[str] = set()
        seen = {*self._parameters, *self._code.co_cellvars, *self._code.co_freevars}
        for statement in run:
            if isinstance(statement, ast.Assign):
                seen.update(_names(statement.value))
                targets = [node for node in _walk(statement.targets) if isinstance(node, ast.Name)]
                seen.update(node.id for node in targets if not isinstance(node.ctx, ast.Store))
                assigned.update({node.id for node in targets} - seen)
            seen.update(_names(statement))
        return {name for name in assigned if mentions.count(name) == self._mentions.count(name)}

    def _declarations(self, shared: Iterable[str]) -> list[ast.stmt]:
        kinds = {"nonlocal": sorted(shared), "global": self._globals}
        return _parse("\n".join(f"{kind} {', '.join(names)}" for kind, names in kinds.items() if names), self._function)


class _Portable(ast.NodeTransformer):
    """Rewrites what would not work in a piece, and gives each part of a comprehension a function of its own."""

    def __init__(self, code: types.CodeType) -> None:
        self._first = code.co_varnames[0] if code.co_argcount and "__class__" in code.co_freevars else None

    def visit(self, node: Any) -> Any:
        if isinstance(node, _FUNCTIONS):
            return node
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("super"), []) if self._first:
                node.args = [ast.copy_location(ast.Name(name, ast.Load()), node) for name in ("__class__", self._first)]
            case ast.AnnAssign(target, _, value):  # a shared variable cannot have an annotation
                return ast.copy_location(ast.Assign([target], value) if value else ast.Pass(), node)
            case _ if _is_closed_comprehension(node):
                for field in {"elt", "key", "value"}.intersection(node._fields):
                    setattr(node, field, _called(getattr(node, field)))
                for loop in node.generators:
                    loop.ifs = list(map(_called, loop.ifs))
                node.is_open, first = True, node.generators[0]
                name = ast.copy_location(ast.Name("_items_", ast.Load()), node)
                items, first.iter = first.iter, name
                return _called(node, _items_=items)
        return node


def _called(expression: ast.expr, **arguments: ast.expr) -> ast.expr:
    call: Any = _parse(f"(lambda {', '.join(arguments)}: 0)()", expression)[0].value  # type: ignore[attr-defined]
    call.func.body, call.args = expression, list(arguments.values())
    return call


def _parse(source: str, at: Any) -> list[ast.stmt]:
    statements = ast.parse(source).body
    for node in (node for statement in statements for node in ast.walk(statement)):
        ast.copy_location(node, at)
    return statements


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Without what is inside inner functions."""
    for node in nodes:
        yield node
        yield from () if isinstance(node, _FUNCTIONS) else _walk(ast.iter_child_nodes(node))


def _names(tree: ast.AST) -> Iterator[str]:
    """Each identifier. Attributes are among them, which does no harm."""
    for node in ast.walk(tree):
        for field in ("id", "attr", "name", "asname", "rest"):
            if isinstance(name := getattr(node, field, None), str):
                yield name.partition(".")[0]


def _is_mangled(name: str) -> bool:
    return name.startswith("__") and not name.endswith("__")


def _blocks_of(statement: ast.AST) -> Iterator[tuple[Any, str]]:
    if not isinstance(statement, _FUNCTIONS):
        for owner in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
            yield from ((owner, field) for field in ("body", "orelse", "finalbody") if getattr(owner, field, None))


def _is_compound(statement: ast.stmt) -> bool:
    return any(_blocks_of(statement))


def _has_block(statement: ast.stmt) -> bool:
    return any(isinstance(node, _BLOCKS) for node in _walk([statement]))


def _has_work(nodes: Sequence[ast.AST]) -> bool:
    return any(isinstance(node, _WORK) for node in _walk(nodes))


def _is_closed_comprehension(node: Any) -> bool:
    if not isinstance(node, _COMPREHENSIONS) or hasattr(node, "is_open"):
        return False
    return _has_work([node]) and not any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node))


def _is_divisible(body: Sequence[ast.stmt]) -> bool:
    working = [statement for statement in body if _has_work([statement])]
    return len(working) > 1 or any(map(_is_compound, working))


def _leaves_loop(node: ast.AST) -> Iterator[bool]:
    """Yields for each `break` and `continue` whose loop is outside `node`."""
    if isinstance(node, ast.Break | ast.Continue):
        yield True
    for owner, field in _blocks_of(node):
        if not (isinstance(node, ast.For | ast.While) and field == "body"):
            yield from itertools.chain.from_iterable(map(_leaves_loop, getattr(owner, field)))


def _final_return(function: ast.FunctionDef) -> list[ast.stmt]:
    last = function.body[-1]
    after = ast.Pass(
        lineno=(last.end_lineno or 0) + 1, end_lineno=(last.end_lineno or 0) + 1, col_offset=0, end_col_offset=0
    )
    return [] if isinstance(last, ast.Return) else _parse("return", after)
