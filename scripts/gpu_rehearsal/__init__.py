"""The CUDA path on a machine with no GPU. docs/internals/gpu.md describes the method."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / folder) for folder in ("kernels", "benchmarks", "tests")]
