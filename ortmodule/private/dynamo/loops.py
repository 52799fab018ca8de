"""Tracing unrolls a loop, which takes time for each turn and fixes their number. Past a limit, its function runs in
eager: a graph for the body would be compiled for many an index, and cost more in each turn than it saves.
"""

import collections
import types
from typing import Any, NamedTuple

from ortmodule.fallback import Cause, is_users
from ortmodule.private.dynamo.corrections import corrects, current_trace, end_graph, notes_of

MOST_TURNS, MOST_OPERATIONS = 256, 5000  # a loop may pass one of them: that over the layers has few, large turns
MOST_LENGTHS = 8  # for which one loop is unrolled
_FEW_TURNS = 8
_LIGHT_TURN = 200  # operations; what a heavier one calls still gets graphs


class Refusal(NamedTuple):
    cause: Cause
    is_light: bool


class Loops:
    """What one wrapper has unrolled."""

    def __init__(self) -> None:
        self.refused: dict[types.CodeType, Refusal] = {}
        self._lengths: dict[Any, set[int]] = collections.defaultdict(set)

    def after_trace(self, output: Any) -> None:
        for loop, turns in notes_of(output).lengths.items():
            self._lengths[loop].add(turns)

    def after_turn(self, tx: Any, head: int) -> None:
        """`head` is the instruction at which the next turn starts."""
        so_far, loop = len(tx.output.graph.nodes), (tx.f_code, head)
        around = {start: counts for start, counts in vars(tx).get("ortmodule_loops", {}).items() if start <= head}
        turns, at_first = around.get(head, (0, so_far))
        vars(tx)["ortmodule_loops"] = around | {head: (turns := turns + 1, at_first)}
        if (operations := so_far - at_first) < turns - 1 or turns < _FEW_TURNS:  # plain Python is cheap
            return
        is_light = operations < _LIGHT_TURN * turns
        if turns > MOST_TURNS and operations > MOST_OPERATIONS:
            self._refuse(tx, is_light, "a loop is too long to be unrolled", "use a recurrent layer or a scan")
        if len(self._lengths[loop]) >= MOST_LENGTHS:
            self._refuse(tx, is_light, "a loop's length keeps changing", f"pad to at most {MOST_LENGTHS} lengths")
        lengths = notes_of(tx.output).lengths
        lengths[loop] = max(turns, lengths.get(loop, 0))

    def _refuse(self, tx: Any, is_light: bool, reason: str, cure: str) -> None:
        place = f"{tx.f_code.co_filename}:{tx.lineno}"
        while tx.f_code.co_name.endswith("comp>") and tx.parent:  # a comprehension is a function in Python 3.11
            tx = tx.parent
        self.refused[tx.f_code] = Refusal(Cause(reason, place, cure=cure), is_light)
        end_graph(reason)


@corrects("long_loops", "symbolic_convert.InstructionTranslatorBase.step")
def _step(original: Any, tx: Any) -> Any:
    before, goes_on = tx.instruction_pointer, original(tx)
    is_turn = goes_on and tx.instruction_pointer < before and is_users(tx.f_code.co_filename)
    if is_turn and (loops := current_trace().loops):
        loops.after_turn(tx, tx.instruction_pointer)
    return goes_on
