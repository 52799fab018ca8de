"""Why a function is compiled once more, in the user's terms: what an earlier trace relied on, and has changed."""

import json
import re
import reprlib
from typing import Any

from ortmodule.private.dynamo.portraits import is_value
from ortmodule.private.dynamo.stored import SIZE_FUNCTIONS, process_state
from ortmodule.private.dynamo.witnesses import Scope, TensorKind, Witness

_SWITCHES = {"grad_mode": "the gradient mode", "autocast_state": "autocast", "default_dtype": "the default dtype"}
_MISSING = "missing"


class Assumptions:
    """In words, so that they hold none of the user's objects."""

    def __init__(self, frame: Any, witnesses: list[Witness], conditions: list[str]) -> None:
        scope, self._state = Scope(frame.f_locals, frame.f_globals), json.loads(process_state())
        self._answers = [(witness, _answer(witness, scope)) for witness in witnesses if _is_telling(witness)]
        self._conditions = conditions

    def broken_by(self, frame: Any) -> list[str]:
        scope, state = Scope(frame.f_locals, frame.f_globals), json.loads(process_state())
        found = [f"{_SWITCHES.get(name, name)} changed" for name in state if state[name] != self._state[name]]
        changes = [(each, old, new) for each, old in self._answers if (new := _answer(each, scope)) != old]
        for witness, old, new in sorted(
            changes, key=lambda change: (change[2] == _MISSING, len(change[0].source.name))
        ):
            found.append(f"`{_in_words(witness.source.name)}` was {old} and is now {new}")
        broken = (text for text in self._conditions if not _holds(text, scope))
        return found or [f"the graph before needed `{_in_words(text)}`" for text in broken]


def _holds(condition: str, scope: Scope) -> bool:
    try:
        return bool(eval(condition, SIZE_FUNCTIONS | scope.names))
    except Exception:  # it is about an axis that is gone, say
        return False


def _is_telling(witness: Witness) -> bool:
    return "type(" not in witness.source.name and witness.kind != "DUPLICATE_INPUT"


def _answer(witness: Witness, scope: Scope) -> str:
    try:
        x = scope[witness.source]
        if witness.kind == "TENSOR_MATCH" and not hasattr(x, "stride"):
            return _value(x)
        answer = witness.ask(scope)
    except Exception:
        return _MISSING
    if witness.kind == "TYPE_MATCH":
        return "None" if x is None else f"a {answer.__name__}"
    if name := witness.options.get("attr", witness.options.get("key")):
        return f"{'with' if answer else 'without'} {_value(name)}"
    if "LENGTH" in witness.kind or "HOOKS" in witness.kind:
        return f"of length {answer[1]}"
    if type(answer) is list and hasattr(x, "keys"):
        return f"a mapping of {', '.join(map(_value, answer)) or 'nothing'}"
    return _value(answer)


def _value(x: Any) -> str:
    if isinstance(x, TensorKind):
        sizes = ", ".join("?" if size is None else str(size) for size in x.sizes)
        strides = [stride for stride in x.strides if stride is not None]
        notes = [f"on {x.device}"] * (x.device.type != "cpu") + ["with a gradient"] * x.requires_grad
        notes += [f"with strides {x.strides}"] * (
            strides != sorted(strides, reverse=True) or strides[-1:] not in ([], [1])
        )
        return " ".join([f"a {str(x.dtype).removeprefix('torch.')} tensor [{sizes}]", *notes])
    if is_value(x):
        return reprlib.repr(x)
    return (
        x.__qualname__
        if callable(x) and hasattr(x, "__qualname__")
        else f"a {type(x).__name__.replace('Tensor', 'tensor')}"
    )


def _in_words(text: str) -> str:
    text = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text)
    text = re.sub(r"L\['kwargs'\]\['(\w+)'\]|[LG]\['(?:__import_)?(\w+)'\]", lambda m: m[1] or m[2], text)
    return re.sub(r"^(args\[0\]|forward\.__self__)\.", "self.", text).replace("_dot_", ".")
