"""Whether the Python around an operator would catch its error. A graph runs outside all of the `try`s that it spans."""

import builtins
import contextlib
import dis
import inspect
import itertools
import types
from typing import Any

from ortmodule.fallback import is_users
from ortmodule.private.names import private

instructions_of = private("torch._dynamo.bytecode_transformation.cleaned_instructions")

_OPERATOR_ERRORS = (RuntimeError, IndexError)
_GLUE = ("BUILD_TUPLE", "EXTENDED_ARG", "NOP")


def is_handled(tx: Any) -> bool:
    """`tx` is Dynamo's innermost frame."""
    while tx is not None:
        in_a_block = tx.current_instruction.exn_tab_entry and is_users(tx.f_code.co_filename)
        if in_a_block and _is_caught(tx.current_instruction, tx.instructions, _verdicts(tx)):
            return True
        tx = getattr(tx, "parent", None)
    return False


def note_context(tx: Any, manager: Any) -> None:
    """Dynamo enters a `with`. An inlined frame keeps no record of what it has entered."""
    if hasattr(manager, "cm_obj") and _suppresses(tx, manager):
        _verdicts(tx)[tx.next_instruction.exn_tab_entry.target] = True


def _verdicts(tx: Any) -> dict[Any, bool]:
    """For the first instruction of each handler, whether it catches."""
    return vars(tx).setdefault("ortmodule_handlers", {})


def _suppresses(tx: Any, variable: Any) -> bool:
    manager, effects = variable.cm_obj, tx.output.side_effects
    if isinstance(manager, contextlib._GeneratorContextManager):
        made_here = effects.has_pending_mutation_of_attr(variable, "gen")
        code = effects.load_attr(variable, "gen").get_code() if made_here else vars(manager)["gen"].gi_code
        instructions = instructions_of(code) if is_users(code.co_filename) else []
        return any(each.opname == "YIELD_VALUE" and _is_caught(each, instructions, {}) for each in instructions)
    if leave := getattr(inspect.getattr_static(type(manager), "__exit__", None), "__code__", None):
        return isinstance(manager, contextlib.suppress) or (is_users(leave.co_filename) and _may_be_true(leave))
    return False


def _may_be_true(code: types.CodeType) -> bool:
    def is_false(instruction: dis.Instruction) -> bool:
        return instruction.opname == "LOAD_CONST" and not instruction.argval

    return any(
        (last.opname == "RETURN_VALUE" and not is_false(before)) or (last.opname == "RETURN_CONST" and last.argval)
        for before, last in itertools.pairwise(dis.get_instructions(code))
    )


def _is_caught(instruction: Any, instructions: list[Any], verdicts: dict[Any, bool]) -> bool:
    """Follows an error from handler to handler. `finally` passes it on."""
    seen = set()
    while instruction.exn_tab_entry and (instruction := instruction.exn_tab_entry.target) not in seen:
        seen.add(instruction)
        if instruction not in verdicts:
            following = instructions[instructions.index(instruction) + 1 :]
            verdicts[instruction] = instruction.opname == "PUSH_EXC_INFO" and _clauses_catch(following)
        if verdicts[instruction]:
            return True
    return False


def _clauses_catch(ahead: list[Any]) -> bool:
    """`ahead` begins with an `except` clause, or with something else that handles an exception."""
    named = list(itertools.takewhile(lambda each: each.opname.startswith(("LOAD_", *_GLUE)), ahead))
    names = [each for each in named if each.opname not in _GLUE]
    if ahead[len(named)].opname != "CHECK_EXC_MATCH":
        return not names and ahead[len(named)].opname == "POP_TOP"  # a bare `except`
    next_clause = next(each.target for each in ahead if each.opname.startswith("POP_JUMP"))
    return any(map(_may_name_operator_error, names)) or _clauses_catch(ahead[ahead.index(next_clause) :])


def _may_name_operator_error(instruction: Any) -> bool:
    kind = getattr(builtins, instruction.argval, None) if instruction.opname == "LOAD_GLOBAL" else None
    return not isinstance(kind, type) or any(issubclass(error, kind) for error in _OPERATOR_ERRORS)
