"""The original's bookkeeping of a loss scale. It touches no tensor; `ortmodule.amp.GradScaler` does the whole job."""

from typing import Any

__all__ = ["DynamicLossScaler", "LossScaler"]


class LossScaler:
    def __init__(self, loss_scale: float) -> None:
        if not loss_scale > 0:
            raise AssertionError(f"loss_scale must be positive, not {loss_scale}")  # the type that callers catch
        self.input_name: str | None = None
        self.loss_scale = self._initial_scale = float(loss_scale)

    def reset(self) -> None:
        self.loss_scale = self._initial_scale

    def update(self, train_step_info: Any) -> float:
        raise NotImplementedError


class DynamicLossScaler(LossScaler):
    """Halves the scale after an overflow, and doubles it after `up_scale_window` steps without one."""

    def __init__(
        self,
        automatic_update: bool = True,
        loss_scale: float = 2.0**16,
        up_scale_window: int = 2000,
        min_loss_scale: float = 1.0,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        super().__init__(loss_scale)
        self.automatic_update, self.up_scale_window = automatic_update, up_scale_window
        self.min_loss_scale, self.max_loss_scale = min_loss_scale, max_loss_scale
        self._finite_steps = 0

    def reset(self) -> None:
        super().reset()
        self._finite_steps = 0

    def update(self, train_step_info: Any) -> float:
        if not self.automatic_update:
            return self.loss_scale
        self._finite_steps += 1
        if not train_step_info.all_finite:
            self.loss_scale, self._finite_steps = max(self.loss_scale / 2, self.min_loss_scale), 0
        elif self._finite_steps >= self.up_scale_window:
            self.loss_scale, self._finite_steps = min(self.loss_scale * 2, self.max_loss_scale), 0
        return self.loss_scale
