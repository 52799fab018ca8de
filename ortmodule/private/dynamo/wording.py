"""Why a graph ends, in the user's terms and with a cure."""

import dataclasses
import linecache
import re
import traceback
from collections.abc import Sequence

from ortmodule.fallback import Cause, ORTModuleONNXModelException, Uncapturable, is_users

_APART = "move it out of the model, or into a small function of its own"
_SHARDING = {"_fully_shard": "FSDP", "FSDPState": "FSDP", "ZeRO-3": "ZeRO-3"}

# The first pattern that is found in Dynamo's message, or in one of ours, applies. No reason keeps the message's own.
_KINDS = [
    (r"^torch failed", None, _APART),
    (
        r"generic_jump|Data-dependent (branching|assertion)|data-dependent jump",
        "Python branches on a tensor's value",
        "use torch.where, or decide before the model is called",
    ),
    (
        r"Tensor\.item\(\)|\btolist\b|\.numpy\(\)|Data.dependent operator|_local_scalar_dense|reads a tensor's value",
        "Python reads a tensor's value",
        "keep it a tensor, or return it and read it outside",
    ),
    (
        r"Dynamic shape operator|[Dd]ynamic slicing|data-dependent (expression|value)",
        "a result's size depends on a tensor's values",
        "keep the size and use a mask, as with torch.where",
    ),
    (r"reorder a debugging function", "an object is logged, or added to a list", "use a tensor, a number or a string"),
    (r"requires_grad", "requires_grad is switched", "switch it before the call"),
    (r"format code|[Ss]tring format", "a number is formatted", "format it outside, or pass it to a logger"),
    (r"\bprint\b", "print is called", "use logging, which does not end a graph"),
    (r"(?i)\b_?random\b", "Python draws a random number", "draw it with torch, or pass it in"),
    (r"\bbackward\(\)|Tensor\.backward", "backward is called", "call it after the captured code has returned"),
    (r"^autograd\.grad is called", None, "take the gradient outside, if you can"),
    (r"`except` may catch", None, "catch the error outside the model, or check for it with a tensor"),
    (r"autograd\.Function", None, "its passes are captured apart, where torch's own operators would join this graph"),
    (r"^a loop('s length| is too long)", None, "its function runs in eager"),
    (r"hook is registered", None, "register it on a result, after the call"),
    (r"compiler\.disable|_dynamo\.disable|graph_break\(\)", "a function opts out of capture", _APART),
    (r"[Gg]enerator", "a generator runs between graphs", "build a list instead"),
    (
        r"[Cc]ontext ?manager",
        "a `with` block switches something that a graph cannot hold",
        "enter it outside the model",
    ),
    (r"^Observed exception", "an exception is raised, or a call cannot be followed", _APART),
    (r"(?i)sparse|nested ?tensor", "a sparse or nested tensor is used", "use a dense tensor, with indices or a mask"),
    (r"HigherOrderOperator|higher_order", "torch's control flow or a torch.func transform is used", _APART),
    (
        r"marked as skipped|Unsupported (function|method) call|builtin",
        "a function that cannot be traced is called",
        _APART,
    ),
    (
        r"(?i)dynamo|setattr|Variable\b|graph break|step_unsupported|\btrac(e|ing)\b",
        "this Python cannot be captured",
        _APART,
    ),
]


def message_of(error: Exception) -> str:
    """A bare assertion has no words of its own, only the user's stack that Dynamo adds after an empty line."""
    if str(error).partition("\n")[0]:
        return str(error)
    origin = traceback.extract_tb(error.__traceback__)[-1]
    return f"torch failed to follow this code, with {type(error).__name__} in {origin.name}: `{origin.line}`"


def cause_of(message: str, stack: Sequence[traceback.FrameSummary] | None, default_place: str) -> Cause:
    frames = [frame for frame in reversed(stack or ()) if is_users(frame.filename)]
    frame = min(frames, key=lambda frame: "-packages" in frame.filename, default=None)  # the user's before a library's
    place = f"{frame.filename}:{frame.lineno}" if frame else default_place
    title, _, rest = message.strip().partition("\n")
    if library := next((name for part, name in _SHARDING.items() if part in f"{message}{stack}"), None):
        return Cause(f"{library}'s hooks run between graphs", place)
    explanation = "".join(re.findall(r"Explanation: (.*)", rest)[:1])
    for pattern, reason, cure in _KINDS:
        if re.search(pattern, f"{title} {explanation}"):
            line = linecache.getline(frame.filename, frame.lineno or 0).strip() if frame else ""
            is_vague = reason and cure == _APART and line
            return Cause(f"{reason}: `{line}`" if is_vague else reason or title, place, cure=cure)
    return Cause(title, place, cure=_APART)


def cause_of_failure(error: Exception, place: str) -> Cause:
    """For an exception of the package's own, while it makes a graph or its plan."""
    if isinstance(error, Uncapturable | NotImplementedError):
        return dataclasses.replace(cause_of(str(error), None, place), error=ORTModuleONNXModelException)
    reason = f"ortmodule failed on this graph, with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return Cause(reason, place, ORTModuleONNXModelException, "please report it, with ORTMODULE_LOG_LEVEL=VERBOSE")
