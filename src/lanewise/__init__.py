"""Lanewise runs ONNX and TFLite models on CPUs, with kernels compiled from Python."""

from lanewise.arrays.calls import get_num_threads, set_num_threads
from lanewise.arrays.ranges import arange
from lanewise.arrays.reductions import argmax, logsumexp, reduce_max, reduce_prod
from lanewise.arrays.scatter import scatter_elements, scatter_nd
from lanewise.arrays.softmax import (
    hardmax,
    log_softmax,
    log_softmax_top_k,
    quantized_log_softmax,
    quantized_softmax,
    softmax,
    top_k,
)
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
    "arange",
    "argmax",
    "get_num_threads",
    "hardmax",
    "log_softmax",
    "log_softmax_top_k",
    "logsumexp",
    "quantized_log_softmax",
    "quantized_softmax",
    "reduce_max",
    "reduce_prod",
    "scatter_elements",
    "scatter_nd",
    "set_num_threads",
    "softmax",
    "top_k",
]
