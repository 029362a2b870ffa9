"""Operators that combine, rank or normalise along axes."""
