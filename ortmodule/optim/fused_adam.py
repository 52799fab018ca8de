"""`FusedAdam`."""

import enum
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ortmodule.optim.gradients import Scaling, zero_gradients
from ortmodule.optim.masters import HALVES, master_of, parameters_of
from ortmodule.private import internals
from ortmodule_kernels import multi_tensor


class AdamWMode(enum.IntEnum):
    """Where weight decay and `eps` enter. docs/guides/mixed-precision.md has the formulas."""

    ADAM_L2_REGULARIZATION = 0
    ADAMW_TRANSFORMERS = 1
    ADAMW_TORCH = 2


class FusedAdam(torch.optim.Optimizer):
    """Adam with one kernel for each parameter group, on the CPU or a GPU.

    In `ADAMW_TORCH` mode it is `torch.optim.AdamW`, but for the defaults of `eps` and `weight_decay`. Either loads the
    other's `state_dict`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        adam_w_mode: AdamWMode = AdamWMode.ADAMW_TRANSFORMERS,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        for name, value in {"lr": lr, "eps": eps, "weight_decay": weight_decay}.items():
            if not value >= 0:
                raise ValueError(f"{name} must be at least 0, not {value}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), not {betas}")
        self._mode, self._set_grad_none = AdamWMode(adam_w_mode), set_grad_none
        super().__init__(
            params,
            {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay},
        )

    def step(self, closure: Callable[[], Any] | None = None, *, scaling: Scaling | None = None) -> Any:  # type: ignore[override]
        """`scaling` is for `FP16_Optimizer`."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if group["params"]:
                    self._step_group(group, scaling or _unscaled(group["params"][0].device), is_wrapped=bool(scaling))
        return loss

    def _step_group(self, group: dict[str, Any], scaling: Scaling, is_wrapped: bool) -> None:
        # Torch counts the steps in which a parameter had a gradient. The other modes count all those of its group.
        counts_all = self._mode != AdamWMode.ADAMW_TORCH
        idle: list[Tensor] = []
        plain: list[Tensor] = []  # row after row
        mastered: list[Tensor] = []
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                if counts_all and "step" in self.state.get(parameter, ()):
                    idle.append(self.state[parameter]["step"])
                continue
            if gradient.is_sparse:
                raise RuntimeError("FusedAdam does not take sparse gradients; use torch.optim.SparseAdam for them")
            state = self.state[parameter]
            weight = master_of(parameter, state) if is_wrapped and parameter.dtype in HALVES else parameter
            if "exp_avg" not in state:
                state.update(_new_state(weight, group.get("step", 0) if counts_all else 0))
            if weight is parameter:
                plain += weight, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"]
            else:
                mastered += weight, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"], parameter

        taken = 1 - scaling.skip
        group["step"] = group.get("step", 0) + (taken if is_wrapped else 1)
        _advance([*idle, *plain[4::5], *mastered[4::6]], taken)
        numbers = adam_numbers(group, self._mode)
        for rows, width in (plain, 5), (mastered, 6):
            multi_tensor.adam([rows[column::width] for column in range(width)], scaling.factor, scaling.skip, numbers)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        zero_gradients(parameters_of(self), self._set_grad_none if set_to_none is None else set_to_none)

    def state_dict(self) -> dict[str, Any]:
        for group in self.param_groups:
            group["step"] = int(group.get("step", 0))
        return super().state_dict()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_mode": int(self._mode), "_set_grad_none": self._set_grad_none}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also ends `load_state_dict`. Torch's checkpoints count steps by parameter, and the original's by group."""
        for option in "amsgrad", "maximize":
            if any(group.get(option) for group in state["param_groups"]):
                raise ValueError(f"FusedAdam cannot continue from a state with {option}=True")
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("bias_correction", True)
            known = {parameter: own for parameter in group["params"] if (own := self.state.get(parameter))}
            for parameter, own in known.items():
                own["step"] = _counter(float(own.get("step", group.get("step", 0))), parameter.device)
            group["step"] = max([int(group.get("step", 0)), *(int(own["step"]) for own in known.values())])


def adam_numbers(group: dict[str, Any], mode: AdamWMode) -> multi_tensor.AdamNumbers:
    lr, eps, decay = float(group["lr"]), float(group["eps"]), float(group["weight_decay"])
    beta1, beta2 = map(float, group["betas"])
    log_beta1, log_beta2 = (math.log(b) if b and group["bias_correction"] else -math.inf for b in (beta1, beta2))
    like_torch = mode == AdamWMode.ADAMW_TORCH
    return multi_tensor.AdamNumbers(
        lr=lr,
        rate1=1 - beta1,
        rate2=1 - beta2,
        log_beta1=log_beta1,
        log_beta2=log_beta2,
        eps=eps if like_torch else 0.0,
        early_eps=0.0 if like_torch else eps,
        l2=decay if mode == AdamWMode.ADAM_L2_REGULARIZATION else 0.0,
        decay_before=1 - lr * decay if like_torch else 1.0,
        decay_after=1 - lr * decay if mode == AdamWMode.ADAMW_TRANSFORMERS else 1.0,
    )


def _new_state(parameter: Tensor, step: float | Tensor) -> dict[str, Tensor]:
    if not parameter.is_floating_point():
        raise RuntimeError(f"FusedAdam takes real floating-point parameters, not {parameter.dtype}")
    moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
    return {"step": _counter(step, parameter.device), **moments}


def _counter(value: float | Tensor, device: torch.device) -> Tensor:
    """On the parameter's device, so that a skipped step can leave it alone without the host knowing."""
    return torch.zeros((), dtype=torch.float32, device=device).add_(
        value.to(device) if torch.is_tensor(value) else value
    )


def _advance(counters: list[Tensor], amount: Tensor) -> None:
    devices = [counter.device for counter in counters]
    if devices.count(amount.device) < len(devices):
        for counter, device in zip(counters, devices):
            counter.add_(amount.to(device))
    elif counters:
        internals.add_to_each(counters, amount)


def _unscaled(device: torch.device) -> Scaling:
    return Scaling(_counter(1, device), _counter(0, device))
