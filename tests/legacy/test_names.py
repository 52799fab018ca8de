"""Scripts written for the original, with its own imports."""

import importlib
import json
import math
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ortmodule
import ortmodule.legacy
from ortmodule import settings
from ortmodule.legacy import names
from ortmodule.settings.notices import SettingWarning
from ortmodule.wrapper import session_of
from small_models import Mlp

T, O = "onnxruntime.training", "onnxruntime.training.ortmodule"  # noqa: E741

SCRIPT = """
import sys, torch
{before}
import ortmodule.legacy
import onnxruntime.training.ortmodule.experimental.json_config
from onnxruntime.training.ortmodule import DebugOptions, LogLevel
from torch_ort import ORTModule, set_seed
from torch_ort.optim import FusedAdam
set_seed(1)
model = ORTModule(torch.nn.Linear(2, 2), DebugOptions(LogLevel.WARNING))
assert onnxruntime.training.optim.FusedAdam is FusedAdam and isinstance(model, ortmodule.ORTModule)
try:
    print("CPUExecutionProvider" in onnxruntime.get_available_providers())
except AttributeError as error:
    print(error)
"""
HIDE = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "onnxruntime" else find(name, *rest)
"""


@pytest.mark.parametrize(
    ("before", "said"), [("", "True"), (HIDE, "needs the onnxruntime package")], ids=["with", "without"]
)
def test_imports_with_and_without_onnxruntime(before, said):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", SCRIPT.format(before=before)]
    assert said in subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def find(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def test_every_module_imports_and_the_main_names_are_ours():
    for name in names.MODULES:
        assert importlib.import_module(name).__name__ == name
    for path, ours in {
        f"{T}.ORTModule": ortmodule.ORTModule,
        f"{O}.options.DebugOptions": ortmodule.DebugOptions,
        f"{O}.register_graph_optimizer": ortmodule.register_graph_optimizer,
        f"{O}.graph_optimizers.utils.GraphMatcher": ortmodule.GraphMatcher,
        f"{T}.optim.fp16_optimizer.FP16_Optimizer": ortmodule.optim.FP16_Optimizer,
        "torch_ort.LogLevel": ortmodule.LogLevel,
    }.items():
        assert find(path) is ours
    assert find("onnxruntime.InferenceSession").__module__.startswith("onnxruntime.capi")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"{T}.nothing")


@pytest.mark.parametrize(
    ("use", "advice"),
    [
        (lambda: find(f"{O}._custom_gradient_registry.register_gradient")("", "Op"), "register_autograd"),
        (lambda: find(f"{T}.utils.hooks.ZeROOffloadSubscriber")(), "ZeRO-3 without it"),
        (lambda: find(f"{T}.optim.LinearWarmupLRScheduler")(10), "lr_scheduler"),
        (lambda: find(f"{T}.api.CheckpointState").load_checkpoint("x"), "ortmodule.ORTModule"),
        (lambda: find(f"{T}.onnxblock.Block").__mro_entries__(()), "ortmodule.ORTModule"),
    ],
)
def test_retired_names_say_what_to_use(use, advice):
    with pytest.raises(NotImplementedError, match=advice):
        use()


def test_assigning_the_globals_changes_the_defaults(monkeypatch):
    from onnxruntime.training import ortmodule as old
    from onnxruntime.training.ortmodule._fallback import _FallbackPolicy

    monkeypatch.setattr(settings, "DEFAULTS", dict(settings.DEFAULTS))
    monkeypatch.delenv("ORTMODULE_FALLBACK_POLICY")
    assert (old.ORTMODULE_FALLBACK_POLICY, old.ORTMODULE_FALLBACK_RETRY) == (120, False)
    old.ORTMODULE_FALLBACK_POLICY, old.ORTMODULE_FALLBACK_RETRY = _FallbackPolicy.FALLBACK_DISABLE, True
    chosen = session_of(old.ORTModule(Mlp())).settings
    assert chosen.fallback_policy.is_disabled() and chosen.fallback_retry
    with pytest.warns(SettingWarning, match="opset 23"):
        old.ONNX_OPSET_VERSION = 23


def test_wrap_exception():
    from onnxruntime.training.ortmodule import _fallback

    wrapped = _fallback.wrap_exception(_fallback.ORTModuleDeviceException, cause := KeyError("x"))
    assert isinstance(wrapped, ortmodule.ORTModuleFallbackException) and wrapped.__cause__ is cause


def test_hierarchical_keeps_the_originals_keys():
    model, x = Mlp(), torch.randn(2, 6)
    wrapped = find(f"{O}.experimental.hierarchical_ortmodule.HierarchicalORTModule")(model)
    assert list(wrapped.state_dict()) == [f"_original_module.{key}" for key in model.state_dict()]
    assert_close(wrapped(x), model(x))
    assert ortmodule.explain(wrapped).graphs


def test_load_from_json(tmp_path, monkeypatch):
    from torch_ort.experimental.json_config import load_from_json

    model, file = ortmodule.ORTModule(Mlp(), eager_rng=True), tmp_path / "config.json"
    with pytest.raises(ValueError, match="needs a path"):
        load_from_json(model)
    for text, error in ('{"Speed": 1}', KeyError), ('{"DebugOptions": {"LogLevel": 9}}', ValueError), ("[", ValueError):
        file.write_text(text)
        with pytest.raises(error, match=r"Speed|LogLevel|not JSON"):
            load_from_json(model, file)
    debug = {"LogLevel": "ERROR", "SaveONNX": True, "ONNXPrefix": "net", "SaveONNXPath": str(tmp_path)}
    flags = ["FALLBACK_DISABLE", "FALLBACK_UNSUPPORTED_DATA"]
    file.write_text(json.dumps({"DebugOptions": debug, "FallbackPolicy": flags, "UseStaticShape": True}))
    monkeypatch.setenv("ORTMODULE_JSON_CONFIG_PATH", str(file))
    with pytest.warns(SettingWarning, match="UseStaticShape"):
        load_from_json(model, "the variable wins")
    model(torch.randn(2, 6))
    assert (tmp_path / "net_optimized_training.onnx").exists()
    chosen = session_of(pickle.loads(pickle.dumps(model))).settings
    assert (chosen.fallback_policy, chosen.log_level, chosen.eager_rng) == (17, ortmodule.LogLevel.ERROR, True)


def test_graph_config_checks_types_and_gives_notice():
    from torch_ort.experimental import graph_config

    model = ortmodule.ORTModule(Mlp())
    for arguments in (Mlp(),), (model, 2):
        with pytest.raises(TypeError):
            graph_config.set_propagate_cast_ops_optimization(*arguments)
    with pytest.warns(SettingWarning, match="Casts are fused"):
        graph_config.set_propagate_cast_ops_optimization(model, level=graph_config.PropagateCastLevel(2))


def test_fused_ops():
    from onnxruntime.training.ortmodule.torch_cpp_extensions import fused_ops

    half, master, flag = nn.Parameter(torch.ones(3).half()), nn.Parameter(torch.ones(3)), torch.zeros(1).int()
    half.grad = torch.tensor([0, 6, 8]).half()
    vector = fused_ops.TorchTensorVector
    fused_ops.unscale_fp16_grads_into_fp32_grads(vector([half]), vector([master]), flag, 2.0)
    norm, each = fused_ops.multi_tensor_l2norm(2048, flag, [[master.grad, torch.tensor([12.0])]], True)
    assert (norm.tolist(), each.tolist(), flag.item()) == ([13], [5, 12], 0)

    twin = nn.Parameter(master.detach().clone())
    twin.grad = master.grad
    torch.optim.AdamW([twin], 0.1).step()
    lists = [[master.grad], [master], [torch.zeros(3)], [torch.zeros(3)]]
    fused_ops.multi_tensor_adam(2048, flag, lists, 0.1, 0.9, 0.999, 1e-8, 1, 2, True, 0.01)
    assert_close(master, twin)

    fused_ops.multi_tensor_scale(2048, flag, [[torch.tensor([1, math.inf])], [target := torch.zeros(2)]], 3.0)
    assert (target.tolist(), flag.item()) == ([3, math.inf], 1)


def test_dynamic_loss_scaler():
    from onnxruntime.training.amp import DynamicLossScaler

    def scales(scaler, steps):
        return [scaler.update(SimpleNamespace(all_finite=step == "+")) for step in steps]

    scaler = DynamicLossScaler(loss_scale=4, up_scale_window=2, min_loss_scale=2, max_loss_scale=8)
    assert scales(scaler, "+++++-+-+--") == [4, 8, 8, 8, 8, 4, 4, 2, 2, 2, 2]
    scaler.reset()
    assert scaler.loss_scale == 4 and scales(DynamicLossScaler(False), "-") == [65536]
    with pytest.raises(AssertionError):
        DynamicLossScaler(loss_scale=0)
