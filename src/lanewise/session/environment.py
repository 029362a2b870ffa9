"""The functions of onnxruntime's module."""

from lanewise.graph import randomness
from lanewise.session.devices import PROVIDER, OrtEpDevice

ONNXRUNTIME_VERSION = "1.32.0"  # whose interface this is; clients compare it with their minimum


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def get_ep_devices() -> list[OrtEpDevice]:
    return [OrtEpDevice()]


def get_version_string() -> str:
    return ONNXRUNTIME_VERSION


def get_build_info() -> str:
    return f"Lanewise, with the interface of onnxruntime {ONNXRUNTIME_VERSION}"


def print_debug_info() -> None:
    print(get_build_info())


def has_collective_ops() -> bool:
    return False


def _no_effect(*arguments: object, **keywords: object) -> None:
    """Accepted and ignored: Lanewise logs by `logging`, reports no usage and loads no GPU code."""


get_all_providers = get_available_providers
disable_telemetry_events = enable_telemetry_events = preload_dlls = _no_effect
set_default_logger_severity = set_default_logger_verbosity = _no_effect
set_global_thread_pool_sizes = set_default_logger_callback = _no_effect
create_and_register_allocator = create_and_register_allocator_v2 = _no_effect


def set_seed(seed: int) -> None:
    """Make random operators without a seed repeatable, in sessions that first run after this."""
    randomness.set_seed(seed)
