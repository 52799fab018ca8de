"""From the elementwise work, casts and row reductions between matrix products to generated kernels."""
