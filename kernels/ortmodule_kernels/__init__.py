"""Tensors in, tensors out: the C++ and Triton kernels behind `ortmodule`. Nothing here is public."""

__all__: list[str] = []
