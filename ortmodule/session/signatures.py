"""The signatures of users' functions."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are evaluated on first use there, and may name what only a type checker imports.
    _OPTIONS: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    _OPTIONS: dict[str, Any] = {}


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, **_OPTIONS)
