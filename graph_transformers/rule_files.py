"""Reads rule files, and says what is wrong with them before any graph is touched."""

from __future__ import annotations

import ast
import codecs
import dataclasses
import difflib
import functools
import keyword
import os
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from graph_transformers.expressions import (
    NO_TENSOR_ARITHMETIC,
    Expression,
    RuleError,
    function_name,
    is_gap,
    operator_name,
    parse,
    split_type,
)
from graph_transformers.inference import OPSET, schema_of, standard_operators
from graph_transformers.patterns import Either, Input, Line, Literal, Nothing, Op, Rest, Rule, TensorType, Term
from graph_transformers.predicates import CONSTANTS, FUNCTIONS

MAX_FILE_BYTES = 1 << 20
MAX_LINES = 100  # in each table of a rule
MAX_DEPTH = 128

BUILTIN = Path(__file__).parent / "rules"
_KEYS = {"doc": str, "defaults": dict, "where": list, "shared": list, "inputs": dict, "match": dict, "replace": dict}
_TYPES = {**_KEYS, "anchor": str}  # `anchor` is newer, so older files may use it as a name
_BUILDERS = {"maybe": 1, "const": 2, "typed": 2}  # functions that only a replacement has, and their argument counts

StrPath = str | os.PathLike[str]


def load_rules(paths: StrPath | Iterable[StrPath]) -> list[Rule]:
    """The rules of these files, in order. A folder stands for its `*.toml` files, sorted by name."""
    rules = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        files = sorted(path.glob("*.toml")) if path.is_dir() else [path]
        if not files:
            raise RuleError(f"{path}: this folder has no .toml file")
        for file in files:
            rules += parse_rules(_read(file), str(file))
    return rules


def builtin_rules(name: str) -> list[Rule]:
    """The rules that ship as `rules/NAME.toml`, or in the folder `rules/NAME`."""
    return list(_builtin_rules(name))


def builtin_names() -> list[str]:
    return sorted(path.stem for path in BUILTIN.iterdir())


@functools.cache
def _builtin_rules(name: str) -> list[Rule]:
    if name not in builtin_names():
        raise RuleError(_unknown("set of built-in rules", name, builtin_names()))
    return load_rules(BUILTIN / name if (BUILTIN / name).is_dir() else BUILTIN / f"{name}.toml")


def parse_rules(text: str, file: str = "<text>") -> list[Rule]:
    try:
        tables = tomllib.loads(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, RecursionError) as error:
        raise RuleError(f"{file}: not valid TOML: {error}") from None
    if not tables:
        raise RuleError(f"{file}: there is no rule in this file")
    return [_RuleReader(name, table, file).read() for name, table in tables.items()]


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RuleError(f"{path}: cannot read this rule file: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise RuleError(f"{path}: a rule file may have at most {MAX_FILE_BYTES} bytes")
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RuleError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None


def _unknown(what: str, name: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name), sorted(known), n=1)
    return f"unknown {what} {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")


class _RuleReader:
    def __init__(self, name: str, table: Any, file: str) -> None:
        self.name, self.table, self.file = name, table, file
        self.terms: dict[str, Term] = {}  # what each name means as an operand
        self.read_names: set[str] = set()
        self.variables: set[str] = set()  # dtypes, sizes and attributes, which need no declaration
        self.formulas: list[Expression] = []  # checked last, when every name is known

    def place(self, *keys: object) -> str:
        return f"{self.file}: " + ".".join(map(str, (self.name, *keys)))

    def error(self, key: str, cause: str) -> RuleError:
        return RuleError(f"{self.place(key)}: {cause}")

    def is_tensor(self, name: str) -> bool:
        term = self.terms.get(name)
        return isinstance(term, Line) or (isinstance(term, Input) and term.kind == "tensor")

    def read(self) -> Rule:
        self.check_layout()
        types = self.read_inputs()
        inputs = tuple(self.terms)
        ends = self.read_match()
        for name in inputs:
            if name not in self.read_names:
                raise self.error(f"inputs.{name}", "no line of `match` reads this input")
        lines = [name for name in self.terms if name not in inputs]
        known = {*self.terms, *self.variables}
        for key, allowed in (("defaults", known.difference(lines)), ("shared", lines)):
            for name in self.table.get(key, ()):
                if not isinstance(name, str) or name not in allowed:
                    raise self.error(key, _unknown("name", name, allowed))
        conditions = [parse(text, self.place(f"where[{i}]")) for i, text in enumerate(self.table.get("where", []))]
        for formula in (*self.formulas, *conditions):
            _check(formula, formula.tree, known)
        replacement = self.read_replacement(known, lines)
        replaced = tuple(name for names, _ in replacement for name in names if name in lines)
        for end in ends:
            if not set(end.outputs) & set(replaced):
                raise self.error(f"match.{end.outputs[0]}", "no later line reads this one, so `replace` must give it")
        return Rule(
            name=self.name,
            doc=self.table.get("doc", ""),
            file=self.file,
            text=repr(self.table),
            ends=ends,
            anchor=self.read_anchor(ends, lines),
            inputs=inputs,
            types=types,
            defaults={k: tuple(v) if isinstance(v, list) else v for k, v in self.table.get("defaults", {}).items()},
            conditions=tuple(conditions),
            shared=tuple(self.table.get("shared", ())),
            replacement=tuple(replacement),
            replaced=replaced,
        )

    def check_layout(self) -> None:
        if not isinstance(self.table, dict) or self.name in _KEYS:
            raise RuleError(f"{self.place()}: every key belongs to a named rule, such as [my_rule] or [my_rule.match]")
        for key, entry in self.table.items():
            if key not in _TYPES:
                raise self.error(key, _unknown("key", key, _TYPES))
            if not isinstance(entry, _TYPES[key]):
                raise self.error(key, "expected a " + {str: "string", list: "list", dict: "table"}[_TYPES[key]])
            if key != "doc" and len(entry) > MAX_LINES:
                raise self.error(key, f"may have at most {MAX_LINES} entries")
        for key in ("match", "replace"):
            if not self.table.get(key):
                raise self.error(key, "this table is missing or empty")

    def names_in(self, table: str, key: str, taken: Collection[str]) -> tuple[str, ...]:
        names = tuple(name.strip() for name in key.split(","))
        for name in names:
            if name in _KEYS and name != "shared":
                raise self.error(f"{table}.{key}", f"{name!r} belongs right under [{self.name}], above the tables")
            if not name.isidentifier() or keyword.iskeyword(name) or name in CONSTANTS:
                raise self.error(f"{table}.{key}", f"{name!r} cannot be a name")
            if name != "_" and (name in taken or names.count(name) > 1):
                raise self.error(f"{table}.{key}", f"the name {name!r} is already in use")
        return names

    def read_inputs(self) -> dict[str, TensorType]:
        types = {}
        for key, text in self.table.get("inputs", {}).items():
            names = self.names_in("inputs", key, {*self.terms, *self.variables})
            spec = parse(text, self.place("inputs", key))
            kind = str(spec) if str(spec) in ("scalar", "constant") else "tensor"
            self.terms.update({name: Input(name, kind) for name in names})
            if kind == "tensor" and str(spec) != "any":
                types.update(dict.fromkeys(names, self.read_type(spec)))
        return types

    def read_type(self, spec: Expression) -> TensorType:
        dtype, dims = split_type(spec.tree)
        if not isinstance(dtype, ast.Name):
            raise spec.error('expected "any", "scalar", "constant" or a type such as "T" or "float32[B, ..., 8]"')
        if dtype.id[0].islower() and dtype.id not in ("any", *CONSTANTS):
            known = ("any", "scalar", "constant", *CONSTANTS)
            raise spec.error(_unknown("type", dtype.id, known) + " (a variable for a dtype begins with a capital)")
        if dtype.id == "any":
            dtype = ast.Name("_")
        self.declare(spec, ast.List([dtype]))
        self.declare(spec, ast.List(dims or []))
        return TensorType(spec, dtype, dims)

    def declare(self, source: Expression, node: ast.expr) -> None:
        """Take in a pattern for a plain value: bare names in it are variables, and the rest are formulas."""
        match node:
            case ast.Name(name) | ast.Starred(ast.Name(name)):
                if self.is_tensor(name):
                    raise source.error(f"{name!r} is a tensor, and cannot be a size, a dtype or an attribute")
                self.variables.add(name)
            case ast.List(items) | ast.Tuple(items):
                if sum(map(is_gap, items)) > 1:
                    raise source.error("a list may have only one `...` or `*name`")
                for item in items:
                    self.declare(source, item)
            case _ if not is_gap(node):
                self.formulas.append(Expression(source.place, node))
            case ast.Starred():
                raise source.error("expected a name after `*`")

    def read_match(self) -> tuple[Line, ...]:
        lines = []
        for key, texts in self.table["match"].items():
            sources = [parse(t, self.place("match", key)) for t in (texts if isinstance(texts, list) else [texts])]
            if not sources:
                raise self.error(f"match.{key}", "the list of alternatives is empty")
            options = tuple(self.read_term(source, source.tree) for source in sources)
            names = self.names_in("match", key, {*self.terms, *self.variables})
            body = options[0] if len(options) == 1 else Either(options)
            if len(names) > 1 and not all(isinstance(option, Op) for option in options):
                raise sources[0].error("a line with several names must be one operator")
            if body.depth > MAX_DEPTH:
                raise sources[0].error(f"a pattern may be at most {MAX_DEPTH} deep")
            outputs = {name: Line(names, index, body) for index, name in enumerate(names) if name != "_"}
            if not outputs:
                raise sources[0].error("this line needs a name")
            self.terms.update(outputs)
            lines.append(next(iter(outputs.values())))
        ends = [line for line in reversed(lines) if self.read_names.isdisjoint(line.outputs)]
        for index, end in enumerate(ends):
            key = f"match.{end.outputs[end.index]}"
            if None in end.heads:
                raise self.error(key, "this line must end in an operator, whichever alternative is taken")
            if index and not any(end.names & earlier.names for earlier in ends[:index]):
                raise self.error(key, "this line shares no value with the lines below it")
        return tuple(ends)

    def read_anchor(self, ends: tuple[Line, ...], lines: list[str]) -> Line | None:
        if (name := self.table.get("anchor")) is None:
            return None
        if not isinstance(line := self.terms.get(name), Line):
            raise self.error("anchor", _unknown("name", name, lines))
        if None in line.heads or len(ends) > 1:
            raise self.error("anchor", "it must name an operator's result, in a rule that has one result")
        return line

    def read_term(self, source: Expression, node: ast.expr) -> Term:
        match node:
            case ast.Name("_"):
                return Term()
            case ast.Constant(None):
                return Nothing()
            case ast.Name(name) if name in self.terms:
                self.read_names.add(name)
                return self.terms[name]
            case ast.Name(name) if name not in CONSTANTS and name not in self.variables:
                raise source.error(
                    _unknown("name", name, self.terms) + " (operands come from `inputs` or a line above)"
                )
            case ast.Call(ast.Name("maybe"), [inner], []):
                op = self.read_term(source, inner)
                if not isinstance(op, Op) or not op.operands or isinstance(op.operands[0], Rest):
                    raise source.error("maybe(...) takes an operator that has an operand")
                return Either((dataclasses.replace(op, optional=True), op.operands[0]))
            case ast.Call(ast.Name("either"), [_, *_] as options, []):
                return Either(tuple(self.read_term(source, option) for option in options))
            case ast.Call(ast.Name("optional"), [inner], []):
                return Either((self.read_term(source, inner), Nothing()))
            case ast.Call(ast.Name("near"), [number, ast.Constant(float(tolerance))], []):
                self.formulas.append(Expression(source.place, number))
                return Literal(self.formulas[-1], tolerance)
            case ast.Call(ast.Name("maybe" | "either" | "optional" | "near")):
                raise source.error("expected maybe(Op(x)), either(a, b), optional(x) or near(number, 1e-3)")
            case ast.Call() if operator_name(node):
                return self.read_op(source, node)
            case ast.BinOp(ast.Name(name)) | ast.BinOp(_, _, ast.Name(name)) if self.is_tensor(name):
                raise source.error(NO_TENSOR_ARITHMETIC)
        self.formulas.append(Expression(source.place, node))
        return Literal(self.formulas[-1])

    def read_op(self, source: Expression, node: ast.Call) -> Op:
        domain, op_type = _check_operator(source, node)
        operands: list[Term] = []
        for argument in node.args:
            if not isinstance(argument, ast.Starred):
                operands.append(self.read_term(source, argument))
            elif isinstance(argument.value, ast.Name) and argument is node.args[-1]:
                self.read_names.add(argument.value.id)
                self.variables.add(argument.value.id)
                operands.append(Rest(argument.value.id))
            else:
                raise source.error("only the last operand may be `*name`")
        attributes, others = {}, None
        for entry in node.keywords:
            self.declare(source, entry.value)
            if entry.arg:
                attributes[entry.arg] = Expression(source.place, entry.value)
            elif isinstance(entry.value, ast.Name):
                others = entry.value.id
            else:
                raise source.error("expected a name after `**`")
        return Op(domain, op_type, tuple(operands), attributes, others)

    def read_replacement(self, known: set[str], lines: list[str]) -> list[tuple[tuple[str, ...], Expression]]:
        replacement, known, taken = [], set(known), known.difference(lines)
        unread: dict[str, Expression] = {}
        for key, text in self.table["replace"].items():
            names = self.names_in("replace", key, taken)
            source = parse(text, self.place("replace", key))
            _check(source, source.tree, known, building=True)
            for node in ast.walk(source.tree):
                unread.pop(getattr(node, "id", ""), None)
            if not set(names) & set(lines):
                unread.update({name: source for name in names if name != "_" and len(names) == 1})
            known.update(names)
            taken.update(names)
            replacement.append((names, source))
        for name, source in unread.items():
            raise source.error(_unknown("matched value", name, lines) + " (and no later line reads it)")
        return replacement


def _check_operator(source: Expression, node: ast.Call) -> tuple[str, str]:
    domain, op_type = operator_name(node) or ("", "")
    if not all(part.isidentifier() for part in ast.unparse(node.func).split(".")):
        raise source.error(f"{ast.unparse(node.func)} is not the name of an operator")
    if domain:
        return domain, op_type
    if (schema := schema_of(op_type)) is None:
        raise source.error(_unknown(f"operator of opset {OPSET}", op_type, standard_operators()))
    for entry in node.keywords:
        if entry.arg and entry.arg not in schema.attributes:
            raise source.error(_unknown(f"attribute of {op_type}", entry.arg, schema.attributes))
    starred = any(isinstance(argument, ast.Starred) for argument in node.args)
    if not starred and not schema.min_input <= len(node.args) <= schema.max_input:
        raise source.error(
            f"{op_type} takes ({', '.join(i.name for i in schema.inputs)}), not {len(node.args)} operands"
        )
    return domain, op_type


def _check(source: Expression, node: ast.AST, known: Collection[str], building: bool = False) -> None:
    """Refuse the names, functions and operators that a formula or a replacement could not evaluate."""
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, ast.Name) and (node.id == "_" or (node.id not in known and node.id not in CONSTANTS)):
        raise source.error(_unknown("name", node.id, {*known, *CONSTANTS} - {"_"}))
    if isinstance(node, ast.Attribute):
        raise source.error(f"{ast.unparse(node)}: values have no fields; use shape(x), rank(x) or dtype(x)")
    if isinstance(node, ast.Call):
        children = [*node.args, *node.keywords]
        functions = {*FUNCTIONS, "present", *(_BUILDERS if building else ())}
        if (name := function_name(node)) is None:
            if not building:
                raise source.error(f"the operator {ast.unparse(node.func)} cannot be used here")
            _check_operator(source, node)
        elif name not in functions:
            raise source.error(_unknown("function", name, {*functions, *standard_operators()}))
        elif node.keywords or len(node.args) != {**_BUILDERS, "present": 1}.get(name, len(node.args)):
            raise source.error(f"wrong arguments in {ast.unparse(node)}")
    for child in children:
        _check(source, child, known, building)
