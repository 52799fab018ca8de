"""What differs between systems: their threads, and the names that Python has on them."""

import os
import shlex
import subprocess
import sys
import textwrap

import pytest

from ortmodule_kernels import toolchain


def run(script, **variables):
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"} | variables
    command = [sys.executable, "-c", textwrap.dedent(script)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_kernels_with_little_work_end_no_threads():
    run("""
        import os
        import torch
        from ortmodule_kernels import attention, choice
        from ortmodule_kernels.convolution import norms
        from ortmodule_kernels.matmul import matmul

        torch.set_num_threads(8)
        choice.set_tuning(False)
        a, q, row = torch.randn(96, 64), torch.randn(1, 3, 16, 8), torch.ones(16)
        image = torch.randn(4, 16, 32, 32).contiguous(memory_format=torch.channels_last)

        def threads_after_a_step():
            matmul(a, a[:64])
            attention.forward(q, q, q, None, None, 0, attention.Options())
            norms.statistics(image, row, row, 0, 1e-5)
            torch.ones(1 << 19).sum()  # wants the whole team
            return set(os.listdir("/proc/self/task"))

        with choice.recording() as used:
            first, *later = [threads_after_a_step() for _ in range(4)]
        assert {name for _, name in used} == {"cpp"}, used
        assert all(threads <= first for threads in later)
    """)


@pytest.mark.may_fall_back
@pytest.mark.parametrize("compiler", ["no-such-compiler", shlex.join([*(toolchain.compiler() or []), "-Dtemplate=no"])])
def test_without_a_working_compiler_a_step_is_eagers(compiler):
    script = """
        import copy, warnings
        import torch, ortmodule

        def operators(model):
            with torch.profiler.profile() as profile:
                model(torch.ones(2, 5, 16)).sum().backward()
            return [event.name for event in profile.events()]

        layer = torch.nn.TransformerEncoderLayer(16, 4, 32, dropout=0.1, batch_first=True)
        model, with_graph = (ortmodule.ORTModule(copy.deepcopy(layer), memory_opt_level=level) for level in (0, 1))
        with warnings.catch_warnings(record=True) as caught:
            assert operators(model) == operators(layer)
            operators(with_graph)
        assert sum("slower kernels" in str(warning.message) for warning in caught) == 1
        assert "no C++ compiler" in ortmodule.explain(model).fallbacks[0] and ortmodule.explain(with_graph).graphs
    """
    run(script, CXX=compiler)


@pytest.mark.skipif(sys.platform != "linux", reason="takes away what Linux has")
@pytest.mark.sweep
def test_a_step_runs_without_what_windows_lacks():
    run("""
        import copy, mmap, os, signal, sys, types, warnings
        import onnx, torch

        torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(1))  # torch imports what it needs on Linux
        for name in "getuid killpg sysconf register_at_fork sched_getaffinity fork uname O_NOFOLLOW".split():
            delattr(os, name)
        del signal.SIGKILL, mmap.MAP_PRIVATE, mmap.MADV_HUGEPAGE, mmap.MADV_DONTNEED
        sys.modules["resource"] = sys.modules["fcntl"] = None

        import ortmodule
        from ortmodule_kernels import cache, toolchain

        cache.sys = toolchain.sys = types.SimpleNamespace(platform="win32")  # torch must go on believing in Linux
        eager = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.LayerNorm(256), torch.nn.GELU())
        model, x = ortmodule.ORTModule(copy.deepcopy(eager)), torch.randn(512, 256)
        with warnings.catch_warnings(record=True) as caught:
            for net in eager, model:
                net(x).square().mean().backward()
        torch.testing.assert_close(model[0].weight.grad, eager[0].weight.grad)
        assert ortmodule.explain(model).graphs
        assert sum("Windows" in str(warning.message) for warning in caught) == 1
    """)
