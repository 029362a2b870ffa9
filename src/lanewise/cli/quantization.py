"""The real numbers that a model's integer inputs and outputs stand for."""

from typing import NamedTuple

import numpy as np

from lanewise.dtypes import Array, DType
from lanewise.model.graph import Model


class Quantization(NamedTuple):
    scale: float
    zero_point: int

    def real(self, codes: Array) -> Array:
        return (codes.astype(np.float64) - self.zero_point) * self.scale

    def codes(self, real: Array, dtype: DType) -> Array:
        nearest = np.rint(real / self.scale) + self.zero_point
        clipped: Array = np.clip(nearest, dtype.lowest, dtype.largest)
        return clipped.astype(dtype.numpy)


def of(model: Model, name: str) -> Quantization | None:
    """That of a tensor with one scale, which in ONNX the node beside it has."""
    scales, zeros = model.metadata.get("quantization", {}).get(name, ((), ()))
    for node in model.graph.nodes:
        ends = {"QuantizeLinear": node.outputs, "DequantizeLinear": node.inputs}.get(node.operator)
        given = [model.constants.get(used) for used in node.inputs[1:] if used]
        if not len(scales) and ends and ends[0] == name and given and all(given):
            scales, zeros, *_ = (*(value.array.ravel() for value in given if value), [0])
    if len(scales) != 1 or not len(zeros) or not 0 < scales[0] < np.inf:
        return None
    return Quantization(float(scales[0]), int(zeros[0]))
