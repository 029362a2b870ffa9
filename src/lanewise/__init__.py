"""Lanewise runs ONNX and TFLite models on CPUs, with kernels compiled from Python."""

from lanewise.errors import (
    InvalidInputError,
    InvalidModelError,
    LanewiseError,
    LimitError,
    UnsupportedError,
)
from lanewise.session import InferenceSession, SessionOptions

__all__ = [
    "InferenceSession",
    "InvalidInputError",
    "InvalidModelError",
    "LanewiseError",
    "LimitError",
    "SessionOptions",
    "UnsupportedError",
]
