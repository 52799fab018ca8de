"""`FP16_Optimizer`."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ortmodule.optim import masters
from ortmodule.optim.carried_scale import CarriedScale
from ortmodule.optim.fused_adam import FusedAdam
from ortmodule.optim.gradients import Scaling, zero_gradients
from ortmodule.optim.masters import HALVES, parameters_of
from ortmodule.private import internals
from ortmodule_kernels import buffers, multi_tensor

_SCHEDULE = ("growth_factor", "backoff_factor", "growth_interval")


def _of_inner(name: str) -> Any:
    return property(lambda self: getattr(self.optimizer, name), lambda self, new: setattr(self.optimizer, name, new))


class FP16_Optimizer(Optimizer):
    """Lets `optimizer` update float32 master copies of its 16-bit parameters, with a dynamic loss scale.

        optimizer.backward(loss); optimizer.clip_master_grads(1.0); optimizer.step(); optimizer.zero_grad()

    The scale moves as that of `torch.amp.GradScaler` does, unless `dynamic` is false. Parameter groups and state are
    the inner optimizer's. Around `FusedAdam`, a step reads the gradients twice and never waits for the GPU.
    """

    param_groups, state, defaults = _of_inner("param_groups"), _of_inner("state"), _of_inner("defaults")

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
        device = parameters_of(self)[0].device
        self._scale = torch.full((), init_scale, dtype=torch.float32, device=device)
        self._growth_tracker = torch.zeros((), dtype=torch.int32, device=device)
        self._schedule = [float(growth_factor), float(backoff_factor), int(growth_interval)]
        self._dynamic = dynamic
        self._skipped = torch.zeros_like(self._scale)
        self._max_norm = math.inf
        self._attach()

    def _attach(self) -> None:
        """Sets up what a pickle leaves out."""
        super().__setstate__({})  # hooks of its own; `Optimizer.__init__` would make groups of its own too
        masters.keep_loaded_state_wide(self.optimizer)
        self._scale_in_use: Tensor | None = None  # a copy, as gradients may outlive a change of the scale
        self._carried = CarriedScale()
        self._carried.watch(parameters_of(self))
        self._note_scaler()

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
        if self._scale_in_use is None:
            self._scale_in_use = self._scale.clone()
        self._carried.watch(parameters_of(self))
        self._carried.backward(loss, self._scale_in_use, options)

    def clip_master_grads(self, max_norm: float) -> Tensor:
        """Has the coming step clip the gradients. Returns their unscaled 2-norm, which is not finite on overflow."""
        if not max_norm >= 0:
            raise ValueError(f"max_norm must be at least 0, not {max_norm}")
        self._max_norm = min(self._max_norm, float(max_norm))
        self._carried.norm = self._gradient_norm(self._unscaling_factor())
        return self._carried.norm.clone()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Updates the masters and the model, unless a gradient overflowed, and then the scale."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            factor = self._unscaling_factor()
            norm = self._gradient_norm(factor) if self._carried.norm is None else self._carried.norm
            if self._max_norm < math.inf:
                factor = factor * (self._max_norm / (norm + 1e-6)).clamp(max=1)
            self._skipped = (~(norm < math.inf)).float()
            if type(self.optimizer).step is FusedAdam.step:
                self.optimizer.step(scaling=Scaling(factor, self._skipped))  # type: ignore[call-overload]
            elif not self.overflow:
                self._step_in_stages(factor)
            if self._dynamic and self._carried.scale is not None:
                torch.ops.aten._amp_update_scale_(self._scale, self._growth_tracker, self._skipped, *self._schedule)
                self._scale_in_use = None
        self._carried.norm, self._max_norm = None, math.inf
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        zero_gradients(parameters_of(self), set_to_none)
        self._carried.clear()
        self._max_norm = math.inf

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self._carried.watch(parameters_of(self))

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with `master_weights` by parameter number and `loss_scaler` as GradScaler has it."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        halves = self._numbered_halves()
        weights = {n: masters.master_of(half, self.state.get(half, {})) for n, half in halves.items()}
        multi_tensor.adopt(list(weights.values()), list(halves.values()))
        scaler = self._note_scaler()
        saved = {**self.optimizer.state_dict(), "master_weights": weights, "loss_scaler": scaler}
        return self._through(self._optimizer_state_dict_post_hooks.values(), saved)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """`master_weights` go into the model too. The state of a plain optimizer leaves weights and scale alone."""
        inner = dict(self._through(self._optimizer_load_state_dict_pre_hooks.values(), dict(state_dict)))
        saved, scaler = inner.pop("master_weights", None), inner.pop("loss_scaler", None)
        halves = self._numbered_halves()
        if saved is not None and {n: x.shape for n, x in saved.items()} != {n: x.shape for n, x in halves.items()}:
            raise ValueError("the saved master weights do not match this optimizer's 16-bit parameters")
        self.optimizer.load_state_dict(inner)
        with torch.no_grad():
            for number, weight in (saved or {}).items():
                masters.set_master(halves[number].copy_(weight), self.state[halves[number]], weight)
        masters.forget_unused_masters(self)
        if scaler := scaler or self.param_groups[0].get("loss_scaler"):
            self._schedule, self._scale_in_use = [scaler[name] for name in _SCHEDULE], None
            self._scale.fill_(scaler["scale"])
            self._growth_tracker.fill_(scaler["_growth_tracker"])
        self._note_scaler()
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name == "_step_supports_amp_scaling":  # `step` would not pass a GradScaler's scale on
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        left_out = ("step", "_carried")  # a scheduler patches `step`
        return {name: x for name, x in vars(self).items() if name not in left_out and not name.endswith("_hooks")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # In pickles of version 0.1.0, the masters stand in the inner optimizer's groups.
        masters.put_back(self.optimizer, vars(self).pop("_halves", []))
        masters.forget_unused_masters(self)
        self._attach()

    def _through(self, hooks: Iterable[Callable[..., Any]], state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in hooks:
            state_dict = state_dict if (new := hook(self, state_dict)) is None else new
        return state_dict

    def _note_scaler(self) -> dict[str, Any]:
        """In the first group, because a distributed checkpoint keeps nothing but the groups and the state."""
        scaler = dict(zip(_SCHEDULE, self._schedule), scale=self.loss_scale, _growth_tracker=int(self._growth_tracker))
        self.param_groups[0]["loss_scaler"] = scaler
        return scaler

    def _numbered_halves(self) -> dict[int, Tensor]:
        return {number: half for number, half in enumerate(parameters_of(self)) if half.dtype in HALVES}

    def _unscaling_factor(self) -> Tensor:
        if self._carried.scale is not None:
            return self._carried.scale.to(self._scale.device).reciprocal()
        if any(group.get("lr", 1) for group in self.param_groups):  # torch makes a state by a step with no rate
            warnings.warn(
                "FP16_Optimizer takes these gradients as unscaled, because they did not come from "
                "optimizer.backward(loss)",
                stacklevel=3,
            )
        return torch.ones_like(self._scale)

    def _gradient_norm(self, factor: Tensor) -> Tensor:
        gradients = [gradient for parameter in parameters_of(self) if (gradient := parameter.grad) is not None]
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        return multi_tensor.sum_of_squares(dense, factor).sqrt()

    def _step_in_stages(self, factor: Tensor) -> None:
        """Any optimizer can work on float32 gradients of the masters. They live only for the step."""
        parameters, state = parameters_of(self), self.state
        with masters.masters_in_place(self.optimizer, lambda half: half.grad is not None or half in state) as pairs:
            wide, halves = [master for master, _ in pairs], [half for _, half in pairs]
            multi_tensor.adopt(wide, halves)  # a stale master must not undo a loaded checkpoint or a clamped weight

            def copy_back(*_: Any) -> None:
                if halves:
                    internals.copy_to_each(halves, wide)

            with _unscaled(parameters, parameters_of(self), factor), _before_post_hooks(self.optimizer, copy_back):
                self.optimizer.step()
            copy_back()
        for parameter in parameters:
            if parameter.dtype not in HALVES and parameter.grad is not None:
                self.state.setdefault(parameter, {})  # a distributed checkpoint wants a state for all, or for none


@contextlib.contextmanager
def _unscaled(parameters: list[Tensor], weights: list[Tensor], factor: Tensor) -> Iterator[None]:
    """Meanwhile each weight has its parameter's gradient, times `factor`. One that needs no master is its own."""
    rows = [(weight, gradient, p) for weight, p in zip(weights, parameters) if (gradient := p.grad) is not None]
    try:
        for weight, gradient, _ in rows:
            weight.grad = gradient.to(weight.dtype) * factor if gradient.is_sparse else _empty_like(weight)
        dense = [row for row in rows if not row[1].is_sparse]
        multi_tensor.scale([gradient for _, gradient, _ in dense], [weight.grad for weight, _, _ in dense], factor)  # type: ignore[misc]
        yield
    finally:
        for _, gradient, parameter in rows:
            parameter.grad = gradient


@contextlib.contextmanager
def _before_post_hooks(optimizer: Optimizer, hook: Callable[..., None]) -> Iterator[None]:
    """So that hooks on the inner optimizer see the model's new weights too."""
    if not (others := getattr(optimizer, "_optimizer_step_post_hooks", None)):
        yield
        return
    with optimizer.register_step_post_hook(hook) as handle:
        others.move_to_end(handle.id, last=False)
        yield


def _empty_like(tensor: Tensor) -> Tensor:
    return (
        buffers.empty(tensor.shape, tensor.dtype, tensor.device) if tensor.is_contiguous() else torch.empty_like(tensor)
    )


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
    if any(hasattr(parameter, "placements") for parameter in parameters_of(optimizer)):
        raise TypeError("FP16_Optimizer cannot take the norm of sharded gradients; use FSDP's own mixed precision")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("LBFGS takes new gradients in the middle of a step, which an overflow could not undo")
