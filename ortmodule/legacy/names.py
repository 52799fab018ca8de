"""The original's modules, and what each of their names is here."""

from types import ModuleType
from typing import Any

import torch

from graph_transformers import graph_matcher
from ortmodule import DebugOptions, LogLevel, ORTModule, __version__, fallback, register_graph_optimizer, settings
from ortmodule.legacy import configuration, fused_ops, loss_scalers, retired, samplers, subscribers
from ortmodule.legacy.hierarchical import HierarchicalORTModule
from ortmodule.optim import AdamWMode, FP16_Optimizer, FusedAdam
from ortmodule.settings import notices


class ORTModuleInitException(fallback.ORTModuleFallbackException):
    """For `except` clauses. There is nothing to build before the first use, so it is never raised."""


class ORTModuleDeviceException(fallback.ORTModuleFallbackException):
    """For `except` clauses. A model may span devices, so it is never raised."""


def wrap_exception(new_exception: type[Exception], raised_exception: BaseException) -> Exception:
    wrapped = new_exception(raised_exception)
    wrapped.__cause__ = raised_exception
    return wrapped


def set_seed(seed: int) -> None:
    """Dropout is seeded from torch's generator, so that is the one to seed."""
    torch.manual_seed(seed)


def configure_ort_compatible_zero_stage3(*_: Any, **__: Any) -> None:
    notices.notify("configure_ort_compatible_zero_stage3", notices.RETIRED["ENABLE_ZERO_STAGE3"])


class _WithSettings(ModuleType):
    """Assigning to one of the original's globals changes that setting's default."""

    def __getattr__(self, name: str) -> Any:
        if name not in _GLOBALS:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return settings.DEFAULTS[_GLOBALS[name]]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _GLOBALS:
            settings.DEFAULTS[_GLOBALS[name]] = settings.parse(_GLOBALS[name], name, value)
            return
        if name == "ONNX_OPSET_VERSION":
            notices.notify(name, notices.RETIRED[name])
        super().__setattr__(name, value)


def _not_installed(name: str) -> Any:
    raise AttributeError(f"onnxruntime.{name} needs the onnxruntime package; ortmodule only stands in for its training")


def _named(*members: Any) -> dict[str, Any]:
    return {member.__name__: member for member in members}


def _public(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


_GLOBALS = {"ORTMODULE_FALLBACK_POLICY": "fallback_policy", "ORTMODULE_FALLBACK_RETRY": "fallback_retry"}
_WRAPPER = _named(ORTModule, DebugOptions, LogLevel)
_FALLBACK = {"_FallbackPolicy": fallback.FallbackPolicy} | _named(
    fallback.ORTModuleFallbackException,
    fallback.ORTModuleIOError,
    fallback.ORTModuleONNXModelException,
    fallback.ORTModuleTorchModelException,
    ORTModuleDeviceException,
    ORTModuleInitException,
    wrap_exception,
)
_OPTIMIZERS = _named(FusedAdam, AdamWMode, FP16_Optimizer)
_T, _O = "onnxruntime.training", "onnxruntime.training.ortmodule"

_WORKING: dict[str, dict[str, Any]] = {
    "onnxruntime": {"set_seed": set_seed, "__getattr__": _not_installed},  # only where it is not installed
    _T: _named(ORTModule),
    f"{_T}.amp": _public(loss_scalers),
    f"{_T}.amp.loss_scaler": _public(loss_scalers),
    f"{_T}.optim": _OPTIMIZERS,
    f"{_T}.optim.fp16_optimizer": _named(FP16_Optimizer),
    f"{_T}.optim.fused_adam": _named(FusedAdam, AdamWMode),
    f"{_T}.utils": {},
    f"{_T}.utils.data": _public(samplers),
    f"{_T}.utils.data.sampler": _public(samplers),
    f"{_T}.utils.hooks": _public(subscribers) | _named(configure_ort_compatible_zero_stage3),
    _O: {**_WRAPPER, **_named(register_graph_optimizer), "ONNX_OPSET_VERSION": 23, "__class__": _WithSettings},
    f"{_O}._fallback": _FALLBACK,
    f"{_O}.experimental": {},
    f"{_O}.experimental.hierarchical_ortmodule": _named(HierarchicalORTModule),
    f"{_O}.experimental.json_config": _named(configuration.load_from_json),
    f"{_O}.graph_optimizer_registry": _named(register_graph_optimizer),
    f"{_O}.graph_optimizers": {},
    f"{_O}.graph_optimizers.utils": _named(
        graph_matcher.GraphMatcher,
        graph_matcher.check_attribute_value,
        graph_matcher.make_constant_node,
        graph_matcher.update_graph,
    ),
    f"{_O}.options": _named(DebugOptions, LogLevel),
    f"{_O}.ortmodule": _named(ORTModule),
    f"{_O}.torch_cpp_extensions": {},
    f"{_O}.torch_cpp_extensions.fused_ops": _public(fused_ops),
    "torch_ort": {**_WRAPPER, "set_seed": set_seed, "__version__": __version__},
    "torch_ort.configure": {},
    "torch_ort.experimental": {},
    "torch_ort.experimental.graph_config": _named(
        configuration.set_propagate_cast_ops_optimization,
        configuration.PropagateCastOpsStrategy,
        configuration.PropagateCastLevel,
    ),
    "torch_ort.experimental.json_config": _named(configuration.load_from_json),
    "torch_ort.optim": _OPTIMIZERS,
    "torch_ort.utils": {},
    "torch_ort.utils.data": _public(samplers),
}

MODULES = {name: _WORKING.get(name, {}) | retired.MODULES.get(name, {}) for name in _WORKING | retired.MODULES}
