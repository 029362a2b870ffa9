"""onnxruntime's options. Those that only tune it are accepted, and have no effect here."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

import numpy as np

from lanewise.dtypes import Array
from lanewise.errors import InvalidInputError, LanewiseError, UnsupportedError, quote
from lanewise.runtime.settings import Precision, checked_precision
from lanewise.session.devices import OrtEpDevice

# The configuration entry that says where the data files of a model given as bytes are.
DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(f"{what} would change the results, and Lanewise cannot honour it")


def _require_pairs(names: Sized, values: Sized) -> None:
    if len(names) != len(values):
        raise InvalidInputError(f"there are {len(names)} names for {len(values)} values")


@dataclass(slots=True, kw_only=True)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise InvalidInputError(f"there is no configuration entry {quote(key)}")
        return self._entries[key]


@dataclass(slots=True, kw_only=True)
class SessionOptions(_Options):
    """How a session runs. For the threads and the limit, 0 means all that is available."""

    intra_op_num_threads: int = 0
    memory_limit: int = 0  # bytes, for one run's intermediate tensors and outputs
    precision: Precision = "float32"  # "fast" allows products with the accuracy of float16
    enable_profiling: bool = False
    profile_file_prefix: str = "lanewise_profile_"

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _dimensions: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _denotations: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _external_initializers: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _data_files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)
    _providers: list[str] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        checked_precision(self.precision)

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        """A field that is younger than the pickle gets its default."""
        SessionOptions.__init__(self)
        for name, value in ((state[0] or {}) | state[1]).items():
            setattr(self, name, value)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix a symbolic dimension of the inputs, so that kernels are compiled for that size."""
        self._dimensions[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """The same for the dimensions that the model marks, such as with "DATA_BATCH"."""
        self._denotations[denotation.lower()] = int(size)

    def add_initializer(self, name: str, value: Any) -> None:
        """An OrtValue or array in place of this initializer, if the model has one so named."""
        self._initializers[name] = np.asarray(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """The same for initializers that the model must have. Their data files are not opened."""
        _require_pairs(names, values)
        self._external_initializers.update(zip(names, map(np.asarray, values), strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """The contents of the model's data files, by the names that the model gives them."""
        _require_pairs(names, buffers)
        _require_pairs(names, lengths)
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._data_files[name] = bytes(memoryview(buffer))[:length]

    def add_provider(self, provider_name: str, options: object) -> None:
        self._providers.append(provider_name)

    def add_provider_for_devices(self, devices: Sequence[OrtEpDevice], options: object) -> None:
        self._providers += [device.ep_name for device in devices]

    def has_providers(self) -> bool:
        return bool(self._providers)

    def set_provider_selection_policy(self, policy: object) -> None:
        """There is one provider to select."""

    set_provider_selection_policy_delegate = set_provider_selection_policy

    def register_custom_ops_library(self, path: str) -> NoReturn:
        _refuse(f"the library of custom operators {quote(path)}")


@dataclass(slots=True, kw_only=True)
class RunOptions(_Options):
    """Setting `terminate` stops runs before they start, or between two steps or iterations."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def _check(self) -> None:
        if self.terminate:
            raise LanewiseError("the run was stopped by RunOptions.terminate")

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        _refuse("a LoRA adapter")
