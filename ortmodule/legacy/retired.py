"""The original's names that have no counterpart. They can be imported, and using one says what to do instead."""

from typing import Any, NoReturn


class Retired:
    def __init__(self, name: str, advice: str) -> None:
        self._name, self._advice = name, advice

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{self._name} is not part of ortmodule. Instead, {self._advice}.")

    __mro_entries__ = __call__  # as a base class

    def __getattr__(self, name: str) -> "Retired":
        if name.startswith("_"):
            raise AttributeError(name)
        return Retired(f"{self._name}.{name}", self._advice)


_T, _O = "onnxruntime.training", "onnxruntime.training.ortmodule"
_ON_DEVICE = "train the torch.nn.Module with ortmodule.ORTModule, or use ExecuTorch for on-device training"

# Module, its names (or * for all), and the advice.
_TABLE = [
    (_T, "is_ortmodule_available", "use `import ortmodule`, which works wherever it is installed"),
    (f"{_T}.api", "*", _ON_DEVICE),
    (f"{_T}.artifacts", "*", _ON_DEVICE),
    (f"{_T}.onnxblock", "*", _ON_DEVICE),
    (f"{_T}.optim", "AdamConfig LambConfig SGDConfig", "use ortmodule.optim.FusedAdam or one of torch.optim"),
    (
        f"{_T}.optim",
        "ConstantWarmupLRScheduler CosineWarmupLRScheduler LinearWarmupLRScheduler PolyWarmupLRScheduler",
        "use torch.optim.lr_scheduler",
    ),
    (
        f"{_T}.utils",
        "extract_data_and_schema unflatten_data_using_schema PrimitiveType ORTModelInputOutputType "
        "ORTModelInputOutputSchemaType",
        "pass nested inputs to ortmodule.ORTModule as they are",
    ),
    (
        f"{_T}.utils",
        "pytorch_type_to_onnx_dtype onnx_dtype_to_pytorch_dtype pytorch_scalar_type_to_pytorch_dtype",
        "use onnx_ir.tensor_adapters.from_torch_dtype and to_torch_dtype",
    ),
    (f"{_T}.utils", "torch_nvtx_range_push torch_nvtx_range_pop nvtx_function_decorator", "use torch.cuda.nvtx"),
    (f"{_T}.utils", "log_memory_usage", "use ORTMODULE_PRINT_MEMORY_STATS=1"),
    (
        f"{_T}.utils.hooks",
        "ZeROOffloadSubscriber",
        "use DeepSpeed's ZeRO-3 without it",
    ),
    (
        f"{_O}._custom_autograd_function",
        "enable_custom_autograd_support",
        "use torch.autograd.Function without it: its backward is always kept",
    ),
    (
        f"{_O}._custom_gradient_registry",
        "register_gradient",
        "use torch.autograd.Function or torch.library.register_autograd",
    ),
    (f"{_O}.experimental.pipe", "ORTPipelineModule", "use ortmodule.ORTModule on the layers of each pipeline stage"),
]


def _modules() -> dict[str, dict[str, Any]]:
    modules: dict[str, dict[str, Any]] = {}
    for module, names, advice in _TABLE:
        members = modules.setdefault(module, {})
        if names == "*":
            members["__getattr__"] = Retired(module, advice).__getattr__
        else:
            members |= {name: Retired(f"{module}.{name}", advice) for name in names.split()}
    return modules


MODULES = _modules()
