"""`FP16_Optimizer`."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ortmodule.optim.fused_adam import FusedAdam
from ortmodule.optim.gradients import Scaling, zero_gradients
from ortmodule_kernels import buffers, multi_tensor

_HALVES = (torch.float16, torch.bfloat16)


class FP16_Optimizer(Optimizer):
    """Lets `optimizer` update float32 master copies of its 16-bit parameters, with a dynamic loss scale.

        optimizer.backward(loss); optimizer.clip_master_grads(1.0); optimizer.step(); optimizer.zero_grad()

    The scale moves as that of `torch.amp.GradScaler` does, unless `dynamic` is false. Parameter groups, state and hooks
    are the inner optimizer's. Around `FusedAdam`, a step reads the gradients twice and never waits for the GPU.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        **others: Any,
    ) -> None:
        _refuse_what_cannot_be_wrapped(optimizer, others)
        if not (0 < init_scale < math.inf and 0 < backoff_factor < 1 < growth_factor and growth_interval >= 1):
            raise ValueError("expected 0 < init_scale, 0 < backoff_factor < 1 < growth_factor and growth_interval >= 1")
        self.optimizer = optimizer
        self._halves: dict[int, Tensor] = {}  # by the `id` of the master, which is quicker to look up than a tensor
        for group in optimizer.param_groups:
            self._make_masters(group)
        device = next(parameter.device for parameter in self._parameters())
        self._scale = torch.full((), init_scale, dtype=torch.float32, device=device)
        self._growth_tracker = torch.zeros((), dtype=torch.int32, device=device)
        self._schedule = [float(growth_factor), float(backoff_factor), int(growth_interval)]
        self._dynamic = dynamic
        self._skipped = torch.zeros_like(self._scale)
        self._is_scaled = False  # whether the gradients came from `backward`
        self._norm: Tensor | None = None
        self._max_norm = math.inf

    @property
    def loss_scale(self) -> float:
        """The scale of the next `backward`. Reading it waits for the GPU."""
        return self._scale.item()

    @property
    def overflow(self) -> bool:
        """Whether the last step was skipped. Reading it waits for the GPU."""
        return bool(self._skipped)

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Accumulates scaled gradients. `options` are those of `Tensor.backward`."""
        self._is_scaled, self._norm = True, None
        (loss.float() * self._scale.to(loss.device)).backward(**options)

    def clip_master_grads(self, max_norm: float) -> Tensor:
        """Has the coming step clip the gradients. Returns their unscaled 2-norm, which is not finite on overflow."""
        if not max_norm >= 0:
            raise ValueError(f"max_norm must be at least 0, not {max_norm}")
        self._max_norm = min(self._max_norm, float(max_norm))
        self._norm = self._gradient_norm(self._unscaling_factor())
        return self._norm.clone()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Updates the masters and the model, unless a gradient overflowed, and then the scale."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            factor = self._unscaling_factor()
            norm = self._gradient_norm(factor) if self._norm is None else self._norm
            if self._max_norm < math.inf:
                factor = factor * (self._max_norm / (norm + 1e-6)).clamp(max=1)
            self._skipped = (~(norm < math.inf)).float()
            if type(self.optimizer).step is FusedAdam.step:
                self.optimizer.step(scaling=Scaling(factor, self._skipped, self._halves))  # type: ignore[call-overload]
            elif not self.overflow:
                self._step_in_stages(factor)
            if self._dynamic and self._is_scaled:
                torch.ops.aten._amp_update_scale_(self._scale, self._growth_tracker, self._skipped, *self._schedule)
        self._norm, self._max_norm = None, math.inf
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        zero_gradients(self._parameters(), set_to_none)
        self._is_scaled, self._norm, self._max_norm = False, None, math.inf

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        if not set(self._halves.values()).isdisjoint(self.param_groups[-1]["params"]):
            self.param_groups.pop()
            raise ValueError("some parameters appear in more than one parameter group")
        self._make_masters(self.param_groups[-1])

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with `master_weights` by parameter number and `loss_scaler` as GradScaler has it."""
        multi_tensor.adopt(*self._pairs())
        scaler = dict(zip(("growth_factor", "backoff_factor", "growth_interval"), self._schedule))
        scaler |= {"scale": self.loss_scale, "_growth_tracker": int(self._growth_tracker)}
        masters = {number: master.detach() for number, master in self._numbered_masters().items()}
        return {**self.optimizer.state_dict(), "master_weights": masters, "loss_scaler": scaler}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Saved master weights go into the model too. The state of a plain optimizer leaves weights and scale alone."""
        inner = dict(state_dict)
        saved, scaler = inner.pop("master_weights", None), inner.pop("loss_scaler", None)
        masters = self._numbered_masters()
        if saved is not None and {n: m.shape for n, m in saved.items()} != {n: m.shape for n, m in masters.items()}:
            raise ValueError("the saved master weights do not match this optimizer's 16-bit parameters")
        self.optimizer.load_state_dict(inner)
        with torch.no_grad():
            for number, weight in (saved or {}).items():
                self._halves[id(masters[number])].copy_(masters[number].copy_(weight))
        if scaler is not None:
            self._schedule = [scaler["growth_factor"], scaler["backoff_factor"], scaler["growth_interval"]]
            self._scale.fill_(scaler["scale"])
            self._growth_tracker.fill_(scaler["_growth_tracker"])

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name == "_step_supports_amp_scaling":  # `step` would not pass a GradScaler's scale on
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "step"}  # which a scheduler has patched
        return state | {"_halves": list(zip(*self._pairs()))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _halves={id(master): half for master, half in state["_halves"]})

    def _make_masters(self, group: dict[str, Any]) -> None:
        state = self.optimizer.state
        for index, half in enumerate(group["params"]):
            if half.dtype in _HALVES:
                master = group["params"][index] = half.detach().float().requires_grad_(half.requires_grad)
                self._halves[id(master)] = half
                if half in state:
                    state[master] = {name: _widened(value) for name, value in state.pop(half).items()}

    def _stepped(self) -> list[Tensor]:
        """What the inner optimizer updates: masters, and the parameters that need none."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _parameters(self) -> list[Tensor]:
        """The model's own, in the same order."""
        stepped = self._stepped()
        return list(map(self._halves.get, map(id, stepped), stepped))  # type: ignore[arg-type]

    def _numbered_masters(self) -> dict[int, Tensor]:
        return {number: master for number, master in enumerate(self._stepped()) if id(master) in self._halves}

    def _pairs(self) -> tuple[list[Tensor], list[Tensor]]:
        masters = list(self._numbered_masters().values())
        return masters, [self._halves[id(master)] for master in masters]

    def _unscaling_factor(self) -> Tensor:
        if self._is_scaled:
            return self._scale.reciprocal()
        warnings.warn(
            "FP16_Optimizer takes these gradients as unscaled, because they did not come from optimizer.backward(loss)",
            stacklevel=3,
        )
        return torch.ones_like(self._scale)

    def _gradient_norm(self, factor: Tensor) -> Tensor:
        gradients = [gradient for parameter in self._parameters() if (gradient := parameter.grad) is not None]
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        return multi_tensor.sum_of_squares(dense, factor).sqrt()

    def _step_in_stages(self, factor: Tensor) -> None:
        """Any optimizer can work on float32 gradients of the masters. They live only for the step."""
        scaled = {m: p.grad for m, p in zip(self._stepped(), self._parameters()) if p.grad is not None}
        unscaled = {master: _empty_like(master) for master, gradient in scaled.items() if not gradient.is_sparse}
        multi_tensor.scale([scaled[master] for master in unscaled], list(unscaled.values()), factor)
        masters, halves = self._pairs()
        multi_tensor.adopt(masters, halves)  # a stale master must not undo a loaded checkpoint or a clamped weight
        try:
            for master, gradient in scaled.items():
                master.grad = gradient.to(master.dtype) * factor if gradient.is_sparse else unscaled[master]
            self.optimizer.step()
        finally:
            for master, gradient in scaled.items():
                master.grad = None if id(master) in self._halves else gradient
        if masters:
            torch.ops.aten._foreach_copy_(halves, masters)


def _empty_like(tensor: Tensor) -> Tensor:
    return (
        buffers.empty(tensor.shape, tensor.dtype, tensor.device) if tensor.is_contiguous() else torch.empty_like(tensor)
    )


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value


def _refuse_what_cannot_be_wrapped(optimizer: Any, keywords: dict[str, Any]) -> None:
    origins = {type(each).__module__.partition(".")[0] for each in (optimizer, getattr(optimizer, "optimizer", None))}
    for framework, is_its in {
        "Apex AMP": hasattr(optimizer, "_amp_stash") or ("apex" in origins and not isinstance(optimizer, Optimizer)),
        "DeepSpeed": "deepspeed" in origins and hasattr(optimizer, "optimizer"),
        "Megatron": "megatron" in origins or any(name.startswith("get_horizontal_model_parallel") for name in keywords),
    }.items():
        if is_its:
            raise NotImplementedError(
                f"FP16_Optimizer does not patch {framework}'s optimizer. Use that optimizer as it is, or replace it "
                "with ortmodule.optim.FP16_Optimizer(ortmodule.optim.FusedAdam(model.parameters()))."
            )
    if keywords:
        raise TypeError(f"FP16_Optimizer has no argument {min(keywords)!r}")
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, FP16_Optimizer):
        raise TypeError(f"FP16_Optimizer wraps a plain torch.optim.Optimizer, not {type(optimizer).__name__}")
    if any(hasattr(parameter, "placements") for group in optimizer.param_groups for parameter in group["params"]):
        raise TypeError("FP16_Optimizer cannot take the norm of sharded gradients; use FSDP's own mixed precision")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("LBFGS takes new gradients in the middle of a step, which an overflow could not undo")
