"""Sums of products: the register tile, and the kernels built on it."""
