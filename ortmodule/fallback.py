"""What happens when a part of a model cannot go through ONNX."""

import enum
import os
import sysconfig
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import graph_transformers
import ortmodule_kernels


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
    cure: str = ""

    def __str__(self) -> str:
        return self.reason + f" (at {self.place})" * bool(self.place) + f"; {self.cure}" * bool(self.cure)


class Uncapturable(Exception):
    """Raised while a graph is made. The graph is to end at `call_site` if there is one, or else to run in eager."""

    def __init__(self, reason: str, place: str = "", call_site: object = None) -> None:
        super().__init__(reason)
        self.reason, self.place, self.call_site = reason, place, call_site


class Untrusted(Exception):
    """Raised in place of a graph that Dynamo may have traced wrongly. The function itself is to run in eager."""


def _folder_of(file: Any) -> str:
    return os.path.join(os.path.dirname(file), "")  # with the separator, or `ortmodule_models.py` would be inside


_FOLDERS = map(_folder_of, (__file__, graph_transformers.__file__, ortmodule_kernels.__file__))
_OURS = (*_FOLDERS, "<ortmodule ", "<generated ")
_PROOFS = os.path.join(_OURS[0], "private", "dynamo", "proofs.py")
_NOT_THE_USERS = (_folder_of(torch.__file__), "<frozen ", "<eval_with_key>", "<onnx>")
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")


def is_ours(file: str) -> bool:
    return file.startswith(_OURS) and file != _PROOFS


def is_users(file: str) -> bool:
    """A library's files are the user's too, except for torch's and Python's."""
    return not (is_ours(file) or file.startswith(_NOT_THE_USERS) or _folder_of(file) == _STANDARD_LIBRARY)


def users_line(stack: Sequence[traceback.FrameSummary]) -> str:
    """The innermost line that is neither torch's nor ours."""
    return next((f"{frame.filename}:{frame.lineno}" for frame in reversed(stack) if is_users(frame.filename)), "")
