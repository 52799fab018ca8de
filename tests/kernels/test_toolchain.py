import ctypes
import shlex

import pytest
import torch

from ortmodule_kernels import toolchain

pytestmark = pytest.mark.usefixtures("own_cache")


def returning(number):
    return f'extern "C" int answer() {{ return {number}; }}'


@pytest.fixture
def compilations(monkeypatch):
    compiled, compile_ = [], toolchain._compile
    monkeypatch.setattr(toolchain, "_compile", lambda *files: compiled.append(compile_(*files)))
    return compiled


def as_a_new_process():
    toolchain._reset()


def test_equal_sources_compile_once_and_come_from_disk_afterwards(compilations):
    sources = [returning(number) for number in (1, 2, 1)]
    for _ in range(2):
        assert [library.answer() for library in toolchain.load_all(sources)] == [1, 2, 1]
        as_a_new_process()
    assert len(compilations) == 2


def test_a_truncated_binary_is_built_again(own_cache, compilations):
    toolchain.load(returning(3))
    (binary,) = own_cache.iterdir()
    binary.write_bytes(binary.read_bytes()[:5000])  # loading this would end the process
    as_a_new_process()
    assert toolchain.load(returning(3)).answer() == 3 and len(compilations) == 2


@pytest.mark.parametrize("changed", ["compiler", "cpu_description", "_headers"])
def test_another_compiler_cpu_or_header_gets_its_own_binary(monkeypatch, compilations, changed):
    toolchain.load(returning(4))
    other = [*toolchain.compiler(), "-DOTHER"]
    monkeypatch.setattr(toolchain, changed, lambda: other)
    as_a_new_process()
    assert toolchain.load(returning(4)).answer() == 4 and len(compilations) == 2


def test_kernels_load_without_a_usable_cache(own_cache):
    own_cache.parent.write_text("a file where the folder should be")
    assert toolchain.load(returning(5)).answer() == 5


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("no-such-compiler", "no C\\+\\+ compiler"),
        (shlex.join(["sh", "-c", "echo out of order; exit 1"]), "out of order"),
        (shlex.join(["sh", "-c", "exit 0"]), "building failed"),
        (shlex.join(["sh", "-c", "sleep 600 & wait"]), "did not finish"),
    ],
)
def test_a_bad_compiler_is_reported_once(monkeypatch, command, cause):
    monkeypatch.setenv("CXX", command)
    monkeypatch.setattr(toolchain, "TIMEOUT_SECONDS", 0.5 if "sleep" in command else 60)
    with pytest.warns(UserWarning, match=cause) as said:
        for number in range(3):
            with pytest.raises(toolchain.Unavailable, match=cause):
                toolchain.load(returning(number))
    assert len(said) == 1


def test_kernels_share_the_openmp_runtime_of_torch():
    source = '#include "threads.h"\nextern "C" int team() { int n;\n#pragma omp parallel\nn = omp_get_num_threads();'
    team, before = toolchain.function(source + "return n; }", "team", returns=ctypes.c_int), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert team() == 3
    finally:
        torch.set_num_threads(before)
