"""What happens when a part of a model cannot go through ONNX."""

import enum
import sysconfig
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch


class FallbackPolicy(enum.IntFlag):
    """Which failures may run in eager. `FALLBACK_DISABLE` overrides the rest."""

    FALLBACK_DISABLE = 1
    FALLBACK_FORCE_TORCH_FORWARD = 2
    FALLBACK_FORCE_TORCH_BACKWARD = 4
    FALLBACK_UNSUPPORTED_DEVICE = 8
    FALLBACK_UNSUPPORTED_DATA = 16
    FALLBACK_UNSUPPORTED_TORCH_MODEL = 32
    FALLBACK_UNSUPPORTED_ONNX_MODEL = 64
    FALLBACK_BAD_INITIALIZATION = 128

    def is_set(self, policy: "FallbackPolicy") -> bool:
        return policy in self

    def is_disabled(self) -> bool:
        return self.is_set(FallbackPolicy.FALLBACK_DISABLE)


class ORTModuleFallbackException(Exception):
    """A part of the model would have run in eager, and the fallback policy forbids that."""

    allowed_by = FallbackPolicy.FALLBACK_FORCE_TORCH_FORWARD | FallbackPolicy.FALLBACK_FORCE_TORCH_BACKWARD


class ORTModuleIOError(ORTModuleFallbackException):
    """The arguments of a call are at fault."""

    allowed_by = ORTModuleFallbackException.allowed_by | FallbackPolicy.FALLBACK_UNSUPPORTED_DATA


class ORTModuleTorchModelException(ORTModuleFallbackException):
    """The model's Python cannot be captured."""

    allowed_by = (
        ORTModuleFallbackException.allowed_by
        | FallbackPolicy.FALLBACK_UNSUPPORTED_TORCH_MODEL
        | FallbackPolicy.FALLBACK_BAD_INITIALIZATION
    )


class ORTModuleONNXModelException(ORTModuleFallbackException):
    """A captured graph has no ONNX form that can run."""

    allowed_by = ORTModuleFallbackException.allowed_by | FallbackPolicy.FALLBACK_UNSUPPORTED_ONNX_MODEL


class FallbackWarning(UserWarning):
    """A part of the model runs in eager."""


@dataclass(frozen=True)
class Cause:
    """Why a graph ends, or why something runs in eager, and the user's `file:line`."""

    reason: str
    place: str
    error: type[ORTModuleFallbackException] = ORTModuleTorchModelException

    def __str__(self) -> str:
        return f"{self.reason} (at {self.place})" if self.place else self.reason


class Uncapturable(Exception):
    """Raised while a graph is made. The graph is to end at `call_site` if there is one, or else to run in eager."""

    def __init__(self, reason: str, place: str = "", call_site: object = None) -> None:
        super().__init__(reason)
        self.reason, self.place, self.call_site = reason, place, call_site


_NOT_THE_USERS = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent) + "/", "<")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def is_users(file: str) -> bool:
    return (not file.startswith(_NOT_THE_USERS) or file in ("<stdin>", "<string>")) and (
        Path(file).parent != _STANDARD_LIBRARY
    )


def users_line(stack: Sequence[traceback.FrameSummary]) -> str:
    """The innermost line that is neither torch's nor ours."""
    return next((f"{frame.filename}:{frame.lineno}" for frame in reversed(stack) if is_users(frame.filename)), "")
