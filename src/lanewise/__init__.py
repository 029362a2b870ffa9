"""Lanewise runs ONNX and TFLite models on CPUs, with kernels compiled from Python."""

from lanewise.errors import (
    InvalidInputError,
    InvalidModelError,
    LanewiseError,
    LimitError,
    UnsupportedError,
)
from lanewise.session.inference import InferenceSession
from lanewise.session.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from lanewise.session.values import IOBinding, ModelMetadata, NodeArg, OrtValue

__version__ = "0.1.0"

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidInputError",
    "InvalidModelError",
    "LanewiseError",
    "LimitError",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "UnsupportedError",
]
