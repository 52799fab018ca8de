"""Whether the Python around an operator would catch its error. A graph runs outside all of the `try`s that it spans."""

import builtins
import contextlib
import dis
import functools
import inspect
import itertools
import types
from typing import Any

from ortmodule.fallback import is_users

_OPERATOR_ERRORS = (RuntimeError, IndexError)
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "BUILD_TUPLE", "EXTENDED_ARG")


def note_context(tx: Any, manager: Any) -> None:
    """Dynamo enters a `with`. An inlined frame keeps no record of what it has entered."""
    if hasattr(manager, "cm_obj") and _suppresses(tx, manager):
        entry = tx.next_instruction.exn_tab_entry
        vars(tx).setdefault("ortmodule_suppressing", set()).add(entry.target.offset)


def is_handled(tx: Any) -> bool:
    """`tx` is Dynamo's innermost frame."""
    while tx is not None:
        if tx.f_code.co_exceptiontable and is_users(tx.f_code.co_filename):
            suppressing = frozenset(getattr(tx, "ortmodule_suppressing", ()))
            if _catches_at(tx.f_code, tx.current_instruction.offset, suppressing):
                return True
        tx = getattr(tx, "parent", None)
    return False


def _suppresses(tx: Any, variable: Any) -> bool:
    manager = variable.cm_obj
    if isinstance(manager, contextlib._GeneratorContextManager):
        made_here = tx.output.side_effects.has_pending_mutation_of_attr(variable, "gen")
        code = tx.output.side_effects.load_attr(variable, "gen").get_code() if made_here else manager.gen.gi_code
        yields = [each.offset for each in dis.get_instructions(code) if each.opname == "YIELD_VALUE"]
        return is_users(code.co_filename) and any(_catches_at(code, offset) for offset in yields)
    if leave := getattr(inspect.getattr_static(type(manager), "__exit__", None), "__code__", None):
        return isinstance(manager, contextlib.suppress) or (is_users(leave.co_filename) and _may_be_true(leave))
    return False


@functools.lru_cache(1024)
def _may_be_true(code: types.CodeType) -> bool:
    def is_false(instruction: dis.Instruction) -> bool:
        return instruction.opname == "LOAD_CONST" and not instruction.argval

    return any(
        (last.opname == "RETURN_VALUE" and not is_false(before)) or (last.opname == "RETURN_CONST" and last.argval)
        for before, last in itertools.pairwise(dis.get_instructions(code))
    )


@functools.lru_cache(4096)
def _catches_at(code: types.CodeType, offset: int, suppressing: frozenset[int] = frozenset()) -> bool:
    """Follows an error from handler to handler. `finally` passes it on, as does a `with` that is not `suppressing`."""
    entries: list[Any] = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    instructions = {each.offset: each for each in dis.get_instructions(code)}
    seen = set()
    while (entry := next((e for e in entries if e.start <= offset < e.end), None)) and entry.target not in seen:
        seen.add(offset := entry.target)
        if offset in suppressing:
            return True
        if instructions[offset].opname != "PUSH_EXC_INFO":
            continue
        clause: int | None = offset + 2
        while clause is not None:
            ahead = [each for position, each in instructions.items() if position >= clause]
            if ahead[0].opname == "POP_TOP":  # a bare `except`
                return True
            named = list(itertools.takewhile(lambda each: each.opname.startswith(("LOAD_", *_LOADS)), ahead))
            if ahead[len(named)].opname != "CHECK_EXC_MATCH":
                break
            if any(map(_may_name_operator_error, named)):
                return True
            clause = next(each.argval for each in ahead if each.opname.startswith("POP_JUMP"))
    return False


def _may_name_operator_error(instruction: dis.Instruction) -> bool:
    if instruction.opname in ("BUILD_TUPLE", "EXTENDED_ARG"):
        return False
    kind = getattr(builtins, str(instruction.argval), None) if instruction.opname in _LOADS else None
    return not isinstance(kind, type) or any(issubclass(error, kind) for error in _OPERATOR_ERRORS)
