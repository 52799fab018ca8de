"""Fake `cuda` tensors beside real CPU ones.

They hold no floats. Integers and booleans that follow from the batch are computed on the side, so that masks and labels
steer a step as they would on a GPU.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map

from .counts import Counts, is_free, needs_values, on_gpu

GPU = torch.device("cuda", 0)


class GpuTensors(FakeTensorMode):
    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.counts = Counts()
        self.opened: dict[Any, Callable[..., Any]] = {}  # float32 operators that are counted by their parts
        self._is_inside = False  # of a call, whose parts are not counted again
        self._known: weakref.WeakKeyDictionary[Any, torch.UntypedStorage] = weakref.WeakKeyDictionary()

    def place(self, model: nn.Module) -> nn.Module:
        """Like `model.cuda()`, for a model on any device. Tied weights stay tied."""
        placed: dict[Tensor, Tensor] = {}
        for module in model.modules():
            for name, x in [*module._parameters.items(), *module._buffers.items()]:
                if x is not None:
                    like = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=GPU)
                    like = nn.Parameter(like, x.requires_grad) if isinstance(x, nn.Parameter) else like
                    setattr(module, name, placed.setdefault(x, like))
        return model

    def dispatch(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_inside or op.namespace == "prim":
            return super().dispatch(op, types, args, kwargs)
        given, target = on_gpu((args, kwargs)), kwargs.get("device")
        if not given and (target is None or target.type != "cuda"):
            return op(*args, **kwargs)
        if op in self.opened and given[0].dtype == torch.float32:
            with self:
                return self.opened[op](*args, **kwargs)
        self._is_inside = True
        try:
            if needs_values(op, args) or (target is not None and target.type == "cpu"):
                result = self._on_host(op, args, kwargs)
                if isinstance(result, Tensor) and target is None:
                    result = self._upload(result)
            elif op is torch.ops.aten.addmm.dtype_out:  # torch 2.11's fake kernel takes the dtype for `beta`
                result = kwargs["out"]
            else:
                result = super().dispatch(op, types, args, kwargs)
                if not is_free(op):
                    self._follow(op, args, kwargs, result)
            self.counts.add_call(op, args, kwargs, result)
        finally:
            self._is_inside = False
        return result

    def _follow(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        results = on_gpu(result)
        if op is torch.ops.aten.topk.default:  # a router's choice, which is taken to be even
            places = torch.arange(results[1].numel()).view(results[1].shape)
            return self._remember(results[1], places % args[0].shape[-1])
        if not results or any(x.is_floating_point() or x.is_complex() for x in results):
            return
        if torch.Tag.nondeterministic_seeded not in op.tags and all(map(self._is_known, on_gpu((args, kwargs)))):
            for x, value in zip(results, tree_leaves(self._on_host(op, args, kwargs))):
                self._remember(x, value)
        else:
            for x in results:
                self._known.pop(x.untyped_storage(), None)

    def _on_host(self, op: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map(self._value, (args, kwargs))
        if op is torch.ops.aten.histc.default:  # which takes no integers on the CPU
            return op(args[0].float(), *args[1:]).to(args[0].dtype)
        return op(*args, **kwargs)

    def _upload(self, value: Tensor) -> Tensor:
        x = FakeTensor(self, torch.empty_like(value, device="meta"), GPU)
        self._remember(x, value)
        return x

    def _is_known(self, x: Tensor) -> bool:
        return x.untyped_storage() in self._known

    def _remember(self, x: Tensor, value: Tensor) -> None:
        self._known.setdefault(x.untyped_storage(), torch.UntypedStorage(x.untyped_storage().nbytes()))
        self._value(x).copy_(value)

    def _value(self, x: Any) -> Any:
        """What is not known is taken to be ones: every row is labelled, every test holds."""
        if isinstance(x, torch.device):
            return torch.device("cpu")
        if not isinstance(x, FakeTensor):
            return x
        with no_dispatch():
            if not self._is_known(x):
                return torch.ones(x.shape, dtype=x.dtype)
            memory = self._known[x.untyped_storage()]
            return torch.empty(0, dtype=x.dtype).set_(memory, x.storage_offset(), x.shape, x.stride())
