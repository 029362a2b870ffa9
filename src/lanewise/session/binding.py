"""`IOBinding`."""

from __future__ import annotations

import copy
import ctypes
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lanewise.dtypes import Array
from lanewise.errors import InvalidInputError, quote
from lanewise.runtime import interrupts
from lanewise.runtime.bound import BoundCall, labels
from lanewise.session.devices import require_cpu
from lanewise.session.loaded import LoadedModel
from lanewise.session.options import RunOptions
from lanewise.session.values import OrtValue, OrtValueVector, numpy_dtype

# Every address but 0, as one buffer: a ctypes type for each size takes many microseconds to make.
_MEMORY: Any = (ctypes.c_byte * (1 << 62)).from_address(1)
_NO_BUFFER = OrtValue(None)
_array_of = operator.attrgetter("_value")


def _at_address(element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    """The caller's memory, which the caller answers for."""
    dtype = numpy_dtype(element_type)
    if dtype.kind not in "OSUT" and -1 not in shape and (address or 0 in shape):
        try:
            return OrtValue(np.ndarray(shape, dtype, _MEMORY, address and address - 1))
        except (TypeError, ValueError, OverflowError):
            pass
    raise InvalidInputError(f"a buffer at address {address} cannot hold {dtype.name}{list(shape)}")


def run_bound(
    loaded: LoadedModel,
    inputs: Mapping[str, OrtValue],
    names: Collection[str],
    buffers: Iterable[OrtValue],
    run_options: RunOptions | None,
) -> list[Any]:
    """The named outputs, each in its buffer if that holds an array."""
    if run_options is not None:
        run_options._check()
        with interrupts.checking(run_options._check):
            return run_bound(loaded, inputs, names, buffers, None)
    if order := loaded.prepared_order(names):
        by_name = dict(zip(names, buffers, strict=True))
        results = run_bound(loaded, inputs, order, [*map(by_name.__getitem__, order)], None)
        return [*map(dict(zip(order, results, strict=True)).__getitem__, names)]
    arrays, limit = [*map(_array_of, inputs.values())], loaded.settings.memory_limit
    call = loaded.call_for(names, inputs)
    return BoundCall(arrays, [*map(_array_of, buffers)], limit).run(call, labels(names, inputs))


class IOBinding:
    """Inputs and outputs that stay attached from run to run."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._buffers: dict[str, OrtValue] = {}
        # Of the last run. An output gets a value of its own only when someone asks.
        self._outputs: list[OrtValue] = []
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        # Any kind of array may share its memory with an output, and only NumPy's own would tell.
        is_array = hasattr(arr_on_cpu, "__array__")
        self._inputs[name] = OrtValue(np.asarray(arr_on_cpu) if is_array else arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self._inputs[name] = _at_address(element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self._buffers[name] = _NO_BUFFER
        elif element_type is None or shape is None:
            raise InvalidInputError(f"the buffer of {quote(name)} needs an element_type and shape")
        else:
            self._buffers[name] = _at_address(element_type, shape, buffer_ptr)

    def _run(self, run_options: RunOptions | None) -> None:
        if not self._buffers:
            raise InvalidInputError("no output is bound")
        loaded, buffers = self._session._loaded, [*self._buffers.values()]
        self._results = run_bound(loaded, self._inputs, self._buffers, buffers, run_options)
        self._outputs = buffers

    def get_outputs(self) -> OrtValueVector:
        pairs = zip(self._outputs, self._results, strict=True)
        self._outputs = [OrtValue(x) if value is _NO_BUFFER else value for value, x in pairs]
        return OrtValueVector(self._outputs)

    get_outputs_as_ortvaluevector = get_outputs

    @property
    def _iobinding(self) -> IOBinding:
        """Clients reach through onnxruntime's wrapper for its native binding."""
        return self

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [*map(copy.deepcopy, self._results)]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._outputs, self._results = [], []

    def synchronize_inputs(self) -> None:
        """A CPU has nothing to wait for."""

    synchronize_outputs = synchronize_inputs
