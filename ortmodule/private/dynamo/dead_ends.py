"""Where a long trace has met a graph break. A later process that would trace the same goes there at once."""

import logging
import pickle
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from ortmodule.private.dynamo import stored
from ortmodule.private.dynamo.corrections import corrects, current_trace

LONG = 100  # operations. A shorter trace costs less to repeat than to check.
_log = logging.getLogger("ortmodule.store")


@corrects("stored_frames", "symbolic_convert.InstructionTranslator.run")
def _run(original: Any, tx: Any) -> Any:
    """Dynamo starts over after a break, and by then has forgotten what led to it."""
    try:
        return original(tx)
    except Exception:
        if dead_end := current_trace().dead_end:
            dead_end.note_attempt(tx.output)
        raise


class Break(NamedTuple):
    message: str
    stack: Sequence[traceback.FrameSummary]
    can_resume: bool


class DeadEnd:
    """Of one frame, while it is converted."""

    def __init__(self, frame: Any, shelf: Any) -> None:
        self._frame, self._shelf = frame, shelf
        self._evidence, self._operations = b"", LONG

    def recall(self) -> Break | None:
        try:
            if data := self._shelf.read_note():
                evidence, message, stack, can_resume = pickle.loads(data)
                if stored.holds(evidence, self._frame):
                    return Break(message, [traceback.FrameSummary(*each) for each in stack], can_resume)
        except Exception as error:
            _log.debug("the stored break of %s does not hold: %r", self._frame.f_code.co_name, error)
        return None

    def note_attempt(self, output: Any) -> None:
        if self._shelf.is_kept and (operations := len(output.root_tracer.graph.nodes)) > self._operations:
            self._evidence, self._operations = b"", operations
            try:
                self._evidence = stored.dump(self._frame, self._frame.f_code, stored.Reliance(output))
            except Exception as error:
                _log.debug("the break of %s is not stored: %r", self._frame.f_code.co_name, error)

    def keep(self, found: Break) -> None:
        if self._evidence:
            stack = [(each.filename, each.lineno, each.name) for each in found.stack]
            self._shelf.write_note(pickle.dumps((self._evidence, found.message, stack, found.can_resume)))
