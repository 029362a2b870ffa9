"""Whole models, through onnxruntime's interface."""

from lanewise.session.inference import InferenceSession

__all__ = ["InferenceSession"]
