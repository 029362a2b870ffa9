"""Operators: for each, its checks, its shape rule and its lowering to kernels."""
