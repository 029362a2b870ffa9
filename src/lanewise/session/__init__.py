"""Whole models, through onnxruntime's interface."""
