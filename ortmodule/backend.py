"""`torch.compile(model, backend="ortmodule")`, which torch finds through the package's entry point."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ortmodule.session.session import Session
from ortmodule.settings import resolve


def compile_for_torch(
    module: torch.fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are `ORTModule`'s settings. `mode` is Inductor's, and has no meaning here."""
    return Session("the compiled function", resolve(None, options or {})).compile(module, inputs)
