"""Operators that make, unpack or multiply integer codes."""
