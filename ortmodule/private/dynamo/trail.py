"""The calls that led to the latest graph break."""

import itertools
import traceback
import types
from collections.abc import Sequence

from ortmodule.fallback import Cause, is_ours
from ortmodule.private.dynamo.wording import cause_of

KNOWN_BREAK = "the function that is called has a graph break"


class Trail:
    """Each function on the way is compiled in turn, and would trace everything before the break again to find it."""

    def __init__(self) -> None:
        self.stack: Sequence[traceback.FrameSummary] = ()

    def cause_of(self, message: str, stack: Sequence[traceback.FrameSummary], place: str) -> Cause:
        if not message.startswith(KNOWN_BREAK):
            self.stack, self._cause = stack or (), cause_of(message, stack, place)
        return self._cause

    def through(self, code: types.CodeType) -> list[traceback.FrameSummary]:
        lines = {line for _, _, line in code.co_lines()}
        here = _name_of(code)
        return [frame for frame in self.stack[1:] if (frame.filename, frame.name) == here and frame.lineno in lines]

    def leads(self, file: str, line: int, callee: types.CodeType) -> bool:
        """A wrapper that is called on the way starts from a function of ours, which the trail has not passed."""
        callers = (a for a, b in itertools.pairwise(self.stack) if (b.filename, b.name) == _name_of(callee))
        return any((a.filename, a.lineno) == (file, line) or (is_ours(file) and is_ours(a.filename)) for a in callers)


def _name_of(code: types.CodeType) -> tuple[str, str]:
    return code.co_filename, code.co_name
