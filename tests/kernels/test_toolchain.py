import ctypes
import shlex
import subprocess
import threading

import pytest
import torch

from kernel_trials import interrupt_everywhere
from ortmodule_kernels import probe, toolchain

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


def test_ctrl_c_at_any_point_leaves_no_build_to_wait_for_ever(monkeypatch):
    monkeypatch.setattr(toolchain, "_build", len)
    for _ in interrupt_everywhere(lambda: toolchain.load("source")):
        other = threading.Thread(target=toolchain.load, args=["source"], daemon=True)
        other.start()
        other.join(60)
        assert not other.is_alive()
        as_a_new_process()


@pytest.fixture
def held_up(monkeypatch):
    """Two cores, and a build in the background that lasts until the source "last" has been built."""
    begun, release, built = threading.Event(), threading.Event(), []

    def build(source):
        if source == "long":
            begun.set()
            release.wait(60)
        built.append(source)
        if source == "last":
            release.set()

    monkeypatch.setattr(toolchain, "_build", build)
    monkeypatch.setattr(toolchain._state, "spare_cores", threading.Semaphore(1))
    toolchain.start(["long"])
    assert begun.wait(60)
    yield built
    release.set()
    toolchain.finish_builds()


def test_a_build_that_is_needed_goes_before_those_that_may_be(held_up):
    toolchain.start(["guessed", "needed"])
    toolchain.load("needed")
    assert held_up == ["needed"]


def test_waiting_for_a_build_lends_a_core_to_the_next(held_up):
    toolchain.start(["next", "last"])
    toolchain.load("long")
    assert held_up == ["next", "last", "long"]


def test_freestanding_code_still_finds_the_c_library():
    source = f'{toolchain.FREESTANDING}\nextern "C" void copy(char* a, char* b, int n) {{ __builtin_memcpy(a, b, n); }}'
    target = ctypes.create_string_buffer(8)
    toolchain.function(source, "copy", ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int)(target, b"kernel", 4)
    assert target.value == b"kern"


@pytest.mark.filterwarnings("ignore:ortmodule uses PyTorch's slower kernels")
def test_the_probe_fails_for_a_compiler_that_builds_only_simple_code(monkeypatch):
    monkeypatch.setenv("CXX", shlex.join([*toolchain.compiler(), "-Dtemplate=unsupported"]))
    assert toolchain.load(returning(6)).answer() == 6
    with pytest.raises(toolchain.Unavailable, match="unsupported"):
        probe.build_kernels()


@pytest.mark.sweep
def test_kernels_build_without_the_builtins_of_gcc_9_and_11(monkeypatch):
    older = ["-U__GNUC__", "-D__GNUC__=8", "-D__builtin_convertvector=absent", "-D__builtin_bit_cast=absent"]
    if "clang" in subprocess.check_output([*toolchain.compiler(), "--version"], text=True):
        pytest.skip("needs GCC")
    monkeypatch.setenv("CXX", shlex.join([*toolchain.compiler(), *older]))
    probe.build_kernels()


def test_kernels_share_the_openmp_runtime_of_torch():
    source = '#include "threads.h"\nextern "C" int team() { int n;\n#pragma omp parallel\nn = omp_get_num_threads();'
    team, before = toolchain.function(source + "return n; }", "team", returns=ctypes.c_int), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert team() == 3
    finally:
        torch.set_num_threads(before)
