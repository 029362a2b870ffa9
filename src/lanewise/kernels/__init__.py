"""Loops over vectors. They know nothing of graphs or files."""
