"""Kernels that work along rows, and the one traversal that they share."""
