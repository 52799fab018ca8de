"""Kernels generated from a description of fused work: C++ on the CPU, Triton on a GPU, plain torch anywhere else."""

from .group import Builder, Group, Output
from .kernel import Kernel, can_compile, kernel_for

__all__ = ["Builder", "Group", "Kernel", "Output", "can_compile", "kernel_for"]
