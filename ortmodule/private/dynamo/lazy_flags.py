"""`if x.flag is None: x.flag = "constant"` is traced once. Dynamo would trace again in the second call, when it is set.

If the branch does nothing but set the flag, a call that finds it so set goes on from the same state. The guard on the
flag then lets both values pass.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ortmodule.private.dynamo.corrections import corrects
from ortmodule.private.dynamo.states import Call, is_constant, other_traces
from ortmodule.private.names import private

_FEATURE = "lazy_flags"
Guard = private("torch._guards.Guard", _FEATURE)

_ONLY_READS = re.compile(r"LOAD_.*|.*_OP|(POP_)?JUMP_(FORWARD|IF).*|TO_BOOL|BUILD_TUPLE|NOT_TAKEN|NOP|EXTENDED_ARG")


def none_or(builder: Any, guard: Any, value: Any) -> None:
    def check(x: Any) -> bool:
        return x is None or (type(x) is type(value) and x == value)

    builder.get_guard_manager(guard).add_lambda_guard(check, [f"{guard.name} in (None, {value!r})"], guard.user_stack)


class _Branch(NamedTuple):
    owner: Any
    name: str
    guard: Any  # that the flag is None
    end: Any  # the instruction after the branch
    traces: Any
    state: dict[Any, Any]


@corrects(_FEATURE, "symbolic_convert.InstructionTranslatorBase._load_attr")
def _test_flag(original: Any, tx: Any, *args: Any) -> Any:
    name, owner, known = tx.current_instruction.argval, tx.stack[-1], len(tx.output.guards)
    at, result = tx.instruction_pointer, original(tx, *args)
    if _skips_unless_none(tx.instructions[at : at + 3]) and _only_sets(tx.instructions[at + 2 :], name):
        flag, jump = tx.stack[-1].realize(), tx.instructions[at + 2]
        if is_constant(flag) and flag.value is None and getattr(flag.source, "member", None) == name:
            own = [(place, each) for place, each in enumerate(tx.output.guards) if each.name == flag.source.name]
            if len(own) == 1 and own[0][0] >= known:  # so nothing has read the flag before
                state = Call(tx.output, [], {}).state
                vars(tx)["ortmodule_branch"] = _Branch(owner, name, own[0][1], jump.target, _traces(tx.output), state)
    return result


def _skips_unless_none(instructions: Sequence[Any]) -> bool:
    """As Dynamo spells POP_JUMP_IF_NOT_NONE."""
    if [each.opname.replace("FORWARD_", "") for each in instructions] != ["LOAD_CONST", "IS_OP", "POP_JUMP_IF_TRUE"]:
        return False
    return instructions[0].argval is None and instructions[1].arg == 1


def _only_sets(instructions: Sequence[Any], name: str) -> bool:
    """They start at the jump over the branch."""
    end = next((index for index, each in enumerate(instructions) if each is instructions[0].target), 0)
    inside = {id(each) for each in instructions[: end + 1]}
    others = {
        (each.opname, each.argval == name)
        for each in instructions[:end]
        if each.opname == "BINARY_OP" or not _ONLY_READS.fullmatch(each.opname)
    }
    return others == {("STORE_ATTR", True)} and all(id(x.target) in inside for x in instructions[:end] if x.target)


def _traces(output: Any) -> Any:
    return other_traces(output), sum(node.op != "placeholder" for node in output.graph.nodes)


@corrects(_FEATURE, "symbolic_convert.InstructionTranslatorBase.push")
def _go_on(original: Any, tx: Any, variable: Any) -> None:
    if (branch := vars(tx).get("ortmodule_branch")) and tx.current_instruction is branch.end:
        del vars(tx)["ortmodule_branch"]
        _let_both_pass(branch, tx.output)
    original(tx, variable)


def _let_both_pass(branch: _Branch, output: Any) -> None:
    state, owner = Call(output, [], {}).state, branch.owner.realize()
    changed = {key for key in state.keys() | branch.state.keys() if state.get(key) != branch.state.get(key)}
    if changed == {(id(owner), branch.name)} and _traces(output) == branch.traces:
        value = output.side_effects.store_attr_mutations[owner][branch.name]
        if is_constant(value) and type(value.as_python_constant()) in (str, bool, int):
            output.guards.inner.remove(branch.guard)
            create = functools.partial(none_or, value=value.as_python_constant())
            output.guards.add(Guard(branch.guard.originating_source, create))
