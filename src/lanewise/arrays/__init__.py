"""Single operators as functions of arrays."""
