"""`IOBinding`."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lanewise.dtypes import Array
from lanewise.errors import InvalidInputError, quote
from lanewise.session.devices import require_cpu
from lanewise.session.values import OrtValue, OrtValueVector, numpy_dtype


def _at_address(element_type: Any, shape: Sequence[int], address: int) -> Array:
    """The caller's memory, which the caller answers for."""
    dtype = numpy_dtype(element_type)
    if dtype.kind in "OSUT" or min(shape, default=0) < 0:
        raise InvalidInputError(f"a buffer cannot hold {dtype.name}{list(shape)}")
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise InvalidInputError(f"a buffer of {size} bytes cannot be at address 0")
    return np.asarray((ctypes.c_byte * size).from_address(address)).view(dtype).reshape(shape)


class IOBinding:
    """Inputs and outputs that stay attached from run to run."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, OrtValue | None] = {}
        self._outputs: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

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
            self._buffers[name] = None
        elif element_type is None or shape is None:
            raise InvalidInputError(f"the buffer of {quote(name)} needs an element_type and shape")
        else:
            self._buffers[name] = OrtValue(_at_address(element_type, shape, buffer_ptr))

    def _run(self, run_options: object) -> None:
        if not self._buffers:
            raise InvalidInputError("no output is bound")
        inputs = {n: v.numpy() if isinstance(v, OrtValue) else v for n, v in self._inputs.items()}
        results = self._session.run(list(self._buffers), inputs, run_options)
        outputs = []
        for (name, buffer), result in zip(self._buffers.items(), results, strict=True):
            if buffer is not None:
                buffer._fill(result, f"output {quote(name)}")
            outputs.append(buffer or OrtValue(result))
        self._outputs = outputs

    def get_outputs(self) -> OrtValueVector:
        return OrtValueVector(self._outputs)

    get_outputs_as_ortvaluevector = get_outputs

    @property
    def _iobinding(self) -> IOBinding:
        """Clients reach through onnxruntime's wrapper for its native binding."""
        return self

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(value.numpy()) for value in self._outputs]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """A CPU has nothing to wait for."""

    synchronize_outputs = synchronize_inputs
