"""Runs the kernels' tests once for each x86 instruction set that this machine has, with torch and ours capped at it.

Arguments go to pytest.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from ortmodule_kernels import toolchain

# The flag in /proc/cpuinfo, then the cap for oneDNN, for ATen, and for the compiler of our kernels.
LEVELS = [
    ("sse4_2", "SSE41", "default", "-mno-avx"),
    ("avx2", "AVX2", "avx2", "-mno-avx512f"),
    ("avx512_vnni", "AVX512_CORE_VNNI", "avx512", "-mno-avx512bf16"),
    ("avx512_bf16", "AVX512_CORE_BF16", "avx512", ""),
    ("amx_bf16", "AVX512_CORE_AMX", "avx512", ""),
]
TESTS = [
    "kernels",
    "compiler/ranges",
    "amp/test_multi_tensor.py",
    "compiler/skipping/test_loss_kernels.py",
    "compiler/skipping/test_row_kernels.py",
]


def main() -> int:
    flags, compiler = toolchain.cpu_description().split(), toolchain.compiler()
    levels = [caps for flag, *caps in LEVELS if flag in flags]
    if not levels or compiler is None:
        sys.exit("This needs an x86 processor, Linux and a C++ compiler.")
    failed = []
    for onednn, aten, ours in levels:
        print(f"== {onednn}", flush=True)
        caps = {"ONEDNN_MAX_CPU_ISA": onednn, "ATEN_CPU_CAPABILITY": aten, "CXX": f"{shlex.join(compiler)} {ours}"}
        command = [sys.executable, "-m", "pytest", "-q", *(f"tests/{path}" for path in TESTS), *sys.argv[1:]]
        if subprocess.run(command, env=os.environ | caps, cwd=Path(__file__).parents[1]).returncode:
            failed.append(onednn)
    print(f"Failed at {', '.join(failed)}" if failed else "Passed at every level")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
