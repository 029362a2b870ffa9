"""A model whatever its file format: nodes, constants, limits and serialising."""
