import re
import runpy
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import ortmodule
from ortmodule import settings
from ortmodule.settings import notices
from ortmodule_kernels import choice
from ortmodule_kernels.matmul import product
from small_models import Mlp

ROOT = Path(__file__).parents[2]
ORIGINAL = """
LOG_LEVEL SAVE_ONNX_PATH FALLBACK_POLICY FALLBACK_RETRY JSON_CONFIG_PATH MEMORY_OPT_LEVEL MEMORY_OPT_CONFIG
USE_TRITON USE_EFFICIENT_ATTENTION USE_FLASH_ATTENTION TRITON_DEBUG TRITON_CONFIG_FILE ENABLE_COMPUTE_OPTIMIZER
ENABLE_LABEL_SPARSE_OPTIMIZER ENABLE_EMBEDDING_SPARSE_OPTIMIZER PRINT_MEMORY_STATS PRINT_INPUT_DENSITY CACHE_DIR
ENABLE_TUNING MAX_TUNING_DURATION_MS TUNING_RESULTS_PATH ONNX_OPSET_VERSION SKIPCHECK_POLICY ENABLE_CUSTOM_AUTOGRAD
ALLOW_AUTOGRAD_CHECKPOINT ATEN_SDPA_FALLBACK DEEPCOPY_BEFORE_MODEL_EXPORT ENABLE_MEM_EFFICIENT_GRAD_MGMT
CONV_ALGO_SEARCH ENABLE_ZERO_STAGE3"""


def notices_on_wrapping_twice():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ortmodule.ORTModule(Mlp()), ortmodule.ORTModule(Mlp())
    return [str(warning.message) for warning in caught if warning.category is notices.SettingWarning]


def test_each_variable_of_the_original_is_known_in_one_way():
    known = [*map(str.upper, settings.TABLE), *notices.RETIRED, *notices.READ_ELSEWHERE]
    assert [name for name in ORIGINAL.split() if known.count(name) != 1] == []


def test_each_setting_is_read_somewhere():
    source = "".join(path.read_text() for path in (ROOT / "ortmodule").rglob("*.py"))
    assert [name for name in settings.TABLE if not re.search(rf"settings\.{name}\b", source)] == []


def test_a_retired_variable_gives_one_notice(monkeypatch):
    assert notices_on_wrapping_twice() == []
    for name in notices.RETIRED:
        monkeypatch.setenv(f"ORTMODULE_{name}", "0")
    expected = [f"ORTMODULE_{name} has no effect. {advice}" for name, advice in notices.RETIRED.items()]
    assert notices_on_wrapping_twice() == expected


@pytest.mark.parametrize(
    ("variable", "advice"),
    [
        ("ORTMODULE_USE_TRITION", "Did you mean ORTMODULE_USE_TRITON?"),
        ("ortmodule_log_level", "Did you mean ORTMODULE_LOG_LEVEL?"),
        ("ORTMODULE_XYZ", "There is no such setting."),
    ],
)
def test_a_misspelt_variable_gets_a_suggestion(monkeypatch, variable, advice):
    monkeypatch.setenv(variable, "1")
    assert notices_on_wrapping_twice() == [f"{variable} has no effect. {advice}"]


def test_values_are_read_loosely_and_bad_ones_explained(monkeypatch):
    for name, value in {
        "FALLBACK_RETRY": " ON ",
        "USE_TRITON": "False",
        "LOG_LEVEL": "error ",
        "EAGER_RNG": "",
    }.items():
        monkeypatch.setenv(f"ORTMODULE_{name}", value)
    found = settings.resolve(None, {})
    assert (found.fallback_retry, found.use_triton, found.log_level.name, found.eager_rng) == (
        True,
        False,
        "ERROR",
        False,
    )
    monkeypatch.setenv("ORTMODULE_USE_TRITON", "maybe")
    with pytest.raises(ValueError, match=r"ORTMODULE_USE_TRITON='maybe'.*1, true, yes, on"):
        settings.resolve(None, {})


def test_the_settings_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "settings_page.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/settings_page.py"


@pytest.mark.parametrize("generates", [True, False])
def test_generated_kernels_can_be_dumped_or_turned_off(monkeypatch, tmp_path, generates):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORTMODULE_TRITON_DEBUG", "1")
    monkeypatch.setenv("ORTMODULE_USE_TRITON", str(generates))
    model, x = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 1)), torch.randn(4, 6)
    wrapped = ortmodule.ORTModule(model)
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), model.parameters()) for m in (wrapped, model)))
    assert any("fused_" in program for program in ortmodule.explain(wrapped).programs) == generates
    assert {file.suffix for file in tmp_path.glob("triton_debug/*")} == ({".cpp", ".txt"} if generates else set())


def test_memory_is_printed_for_each_phase(capsys):
    ortmodule.ORTModule(Mlp(), print_memory_stats=True)(torch.randn(2, 6)).sum().backward()
    phases = re.findall(r"Mlp: call 0: (\w+ \w+) ", capsys.readouterr().err)
    assert phases == ["before forward", "after forward", "after backward"]


def test_a_wrapper_without_tuning_times_no_kernel_and_leaves_the_others_alone(monkeypatch, tmp_path):
    timed = []
    monkeypatch.setattr(choice, "_tuning", True)
    monkeypatch.setattr(choice.cache, "_chosen_dir", tmp_path)
    monkeypatch.setattr(choice._Trial, "fastest_first", lambda trial, right: timed.append(trial.operator) or right)
    monkeypatch.setattr(product, "_rankings", {})
    tuned = ortmodule.ORTModule(Mlp())
    monkeypatch.setenv("ORTMODULE_ENABLE_TUNING", "0")
    ortmodule.ORTModule(Mlp())(torch.randn(4, 6)).sum().backward()
    assert not timed
    tuned(torch.randn(4, 6))
    assert timed


def test_kernels_can_be_generated_without_triton():
    wrapped = ortmodule.ORTModule(nn.Sequential(nn.Linear(6, 8), nn.GELU()), use_triton=False, generate_kernels=True)
    wrapped(torch.randn(4, 6))
    assert "fused_gelu" in ortmodule.explain(wrapped).programs[0]
