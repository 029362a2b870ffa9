"""Readers: a file in, a `Model` out. The quirks of formats and opsets end here."""
