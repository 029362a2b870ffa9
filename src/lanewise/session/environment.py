"""The functions of onnxruntime's module."""

from lanewise.graph import randomness

PROVIDER = "CPUExecutionProvider"


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def _no_effect(*arguments: object, **keywords: object) -> None:
    """Accepted and ignored: Lanewise keeps no log, reports no usage and loads no GPU library."""


get_all_providers = get_available_providers
disable_telemetry_events = enable_telemetry_events = preload_dlls = _no_effect
set_default_logger_severity = set_default_logger_verbosity = _no_effect
set_global_thread_pool_sizes = _no_effect


def set_seed(seed: int) -> None:
    """Make random operators without a seed repeatable, in sessions that first run after this."""
    randomness.set_seed(seed)
