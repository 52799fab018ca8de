"""Private names of torch. Any release may drop one, so each is looked up here, and its loss is on record."""

import pkgutil
from typing import Any, NoReturn

CAPTURE, EXPORT = "capture", "export"

NAMES: dict[str, str] = {}  # each name that was looked up, and the feature that needs it
MISSING: set[str] = set()


class UnsupportedTorch(RuntimeError):
    pass


def private(name: str, feature: str = CAPTURE) -> Any:
    """Where torch lacks `name`, a class stands in. It can be subclassed and asked for instances, but not called."""
    NAMES[name] = feature
    if (found := optional(name)) is not None:
        return found
    MISSING.add(name)

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UnsupportedTorch(f"this version of torch lacks {name}; see `python -m ortmodule doctor`")

    return type("Missing", (Exception,), {"__init__": refuse})


def optional(name: str, default: Any = None) -> Any:
    """For a name that only some of the supported versions have."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return default
