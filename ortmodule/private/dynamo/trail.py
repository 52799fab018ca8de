"""The calls that led to the latest graph break."""

import itertools
import traceback
import types
from collections.abc import Sequence

from ortmodule.fallback import Cause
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
        here = code.co_filename, code.co_name
        return [frame for frame in self.stack[1:] if (frame.filename, frame.name) == here and frame.lineno in lines]

    def leads(self, file: str, line: int, callee: types.CodeType) -> bool:
        steps = ((a.filename, a.lineno, b.filename, b.name) for a, b in itertools.pairwise(self.stack))
        return (file, line, callee.co_filename, callee.co_name) in steps
