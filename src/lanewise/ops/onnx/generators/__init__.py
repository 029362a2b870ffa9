"""Operators that make a tensor from a few numbers."""
