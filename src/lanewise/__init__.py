"""Lanewise runs ONNX and TFLite models on CPUs, with kernels compiled from Python."""

import importlib
from typing import TYPE_CHECKING, Any

from lanewise.errors import (
    InvalidInputError,
    InvalidModelError,
    LanewiseError,
    LimitError,
    UnsupportedError,
)
from lanewise.session import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    InferenceSession,
    IOBinding,
    ModelMetadata,
    NodeArg,
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtEpDevice,
    OrtExecutionProviderDevicePolicy,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    OrtMemoryInfo,
    OrtMemType,
    OrtValue,
    OrtValueVector,
    RunOptions,
    SessionOptions,
    copy_tensors,
    create_and_register_allocator,
    create_and_register_allocator_v2,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_ep_devices,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    set_default_logger_callback,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)

if TYPE_CHECKING:
    from lanewise import dropin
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
    from lanewise.interpreter import Interpreter
    from lanewise.preparing import prepare

__version__ = "0.1.0"

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "Interpreter",
    "InvalidInputError",
    "InvalidModelError",
    "LanewiseError",
    "LimitError",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtEpDevice",
    "OrtExecutionProviderDevicePolicy",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "OrtValueVector",
    "RunOptions",
    "SessionOptions",
    "UnsupportedError",
    "arange",
    "argmax",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "dropin",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_num_threads",
    "get_version_string",
    "hardmax",
    "has_collective_ops",
    "log_softmax",
    "log_softmax_top_k",
    "logsumexp",
    "preload_dlls",
    "prepare",
    "print_debug_info",
    "quantized_log_softmax",
    "quantized_softmax",
    "reduce_max",
    "reduce_prod",
    "scatter_elements",
    "scatter_nd",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_num_threads",
    "set_seed",
    "softmax",
    "top_k",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """What a session does not need is imported when first used, so that one starts sooner."""
        if name in ("dropin", "interpreter"):
            return importlib.import_module(f"lanewise.{name}")
        if home := {"Interpreter": "interpreter", "prepare": "preparing"}.get(name):
            found = getattr(importlib.import_module(f"lanewise.{home}"), name)
            return globals().setdefault(name, found)
        if name in __all__:
            for module in ("calls", "softmax", "reductions", "ranges", "scatter"):
                found = getattr(importlib.import_module(f"lanewise.arrays.{module}"), name, None)
                if getattr(found, "__module__", "") == f"lanewise.arrays.{module}":
                    return globals().setdefault(name, found)
        raise AttributeError(f"module 'lanewise' has no attribute {name!r}")
