"""From a model's graph to a `Program`: trace, rewrite, lower and assemble."""
