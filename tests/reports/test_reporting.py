"""Settings, the report, logs and progress."""

import io
import logging
import time

import pytest
import torch

from ortmodule import DebugOptions, LogLevel, ORTModule, explain
from ortmodule.reports import progress
from parity import train_step
from small_models import Mlp, Program


def settings_of(net):
    return net._ortmodule_session.settings


def test_keyword_beats_variable_beats_debug_options(monkeypatch):
    options = DebugOptions(log_level=LogLevel.ERROR)
    assert settings_of(ORTModule(Mlp(), options)).log_level is LogLevel.ERROR
    monkeypatch.setenv("ORTMODULE_LOG_LEVEL", " fatal ")
    assert settings_of(ORTModule(Mlp(), options)).log_level is LogLevel.FATAL
    assert settings_of(ORTModule(Mlp(), options, log_level="INFO")).log_level is LogLevel.INFO


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(TypeError, match="did you mean 'eager_rng'"):
        ORTModule(Mlp(), eager_rgn=True)
    monkeypatch.setenv("ORTMODULE_FALLBACK_POLICY", "never")
    with pytest.raises(ValueError, match=r"ORTMODULE_FALLBACK_POLICY.*FALLBACK_DISABLE"):
        ORTModule(Mlp())


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"log_level": 2}, TypeError),
        ({"save_onnx": True, "onnx_prefix": "a", "save_path": "no/such/folder"}, OSError),
        ({"save_onnx": True, "onnx_prefix": 3}, TypeError),
        ({"save_onnx": True}, ValueError),
    ],
)
def test_bad_debug_options(arguments, error):
    with pytest.raises(error):
        DebugOptions(**arguments)


def test_report_fits_a_screen_and_names_the_kernels():
    net = ORTModule(Program(lambda m, x, name: getattr(m.head(m.features(x)), name)()))
    assert "nothing has been captured" in str(explain(net))
    for name in ("sin", "cos", "lgamma", "exp", "tanh", "abs"):
        train_step(net, torch.randn(4, 6), name)
    report = explain(net)
    lines = str(report).splitlines()
    assert len(report.graphs) == 6 and len(lines) <= 30 and max(map(len, lines)) <= 100
    assert "matmul=" in str(report) and "lgamma" in str(report)


def test_explain_needs_a_wrapper():
    with pytest.raises(TypeError, match="ORTModule"):
        explain(Mlp())


def test_info_level_logs_each_compilation(caplog):
    with caplog.at_level(logging.INFO, "ortmodule"):
        ORTModule(Mlp())(torch.randn(4, 6))
        assert "nodes compiled" not in caplog.text
        ORTModule(Mlp(), DebugOptions(log_level=LogLevel.INFO))(torch.randn(4, 6))
    assert "nodes compiled" in caplog.text


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_first_call_shows_progress(monkeypatch, is_terminal):
    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal

    def close_after_a_look(self, close=progress.Progress.close):
        while self._thread.is_alive() and "Mlp" not in screen.getvalue():
            time.sleep(0.01)
        close(self)

    screen = Screen()
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress.Progress, "close", close_after_a_look)
    ORTModule(Mlp())(torch.randn(4, 6))
    shown = screen.getvalue()
    assert "ortmodule: Mlp: " in shown and ("\r" in shown, shown.count("\n")) == (is_terminal, not is_terminal)
