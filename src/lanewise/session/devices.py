"""onnxruntime's ways to say where a tensor lives. Here that is always the CPU."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

from lanewise.errors import UnsupportedError, quote

PROVIDER = "CPUExecutionProvider"


def require_cpu(device_type: str) -> None:
    if str(device_type).lower() != "cpu":
        raise UnsupportedError(f'the device is {quote(device_type)}, but Lanewise has only "cpu"')


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtHardwareDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


class OrtExecutionProviderDevicePolicy(IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


class OrtDevice:
    """Stands for both of onnxruntime's classes of this name: the native one, and its wrapper."""

    def __init__(self, device_type: int | OrtDevice = 0, *memory_vendor_and_id: int) -> None:
        if not isinstance(device_type, OrtDevice) and device_type != self.cpu():
            require_cpu(f"of type {device_type}")

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        require_cpu(ort_device_name)
        return OrtDevice()

    @staticmethod
    def cpu() -> int:
        return 0

    @staticmethod
    def cuda() -> int:
        return 1

    # The CPU's number in each of these numberings is also 0.
    default_memory = device_type = device_id = cpu
    device_vendor_id = vendor_id = device_mem_type = mem_type = cpu

    def _get_c_device(self) -> OrtDevice:
        return self


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str = "Cpu"
    allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_ARENA_ALLOCATOR
    device_id: int = 0
    mem_type: OrtMemType = OrtMemType.DEFAULT
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0

    def __post_init__(self) -> None:
        require_cpu(self.name)


class OrtArenaCfg:
    """Accepted and ignored: the arena's size is planned, not grown."""

    def __init__(self, *sizes: object) -> None:
        pass


@dataclass(frozen=True)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType = OrtHardwareDeviceType.CPU
    vendor: str = ""
    vendor_id: int = 0
    device_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OrtEpDevice:
    ep_name: str = PROVIDER
    ep_vendor: str = "Lanewise"
    ep_metadata: dict[str, str] = field(default_factory=dict)
    ep_options: dict[str, str] = field(default_factory=dict)
    device: OrtHardwareDevice = field(default_factory=OrtHardwareDevice)
