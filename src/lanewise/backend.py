"""Lanewise as an `onnx.backend.base.Backend`. The module itself can stand for one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from lanewise.errors import InvalidInputError, LanewiseError, UnsupportedError, quote
from lanewise.formats.onnx.opsets import NEWEST_OPSET
from lanewise.session.inference import InferenceSession


class PreparedModel(base.BackendRep):
    def __init__(self, model: onnx.ModelProto) -> None:
        self.session = InferenceSession(model.SerializeToString())
        self._inputs = [port.name for port in self.session.get_inputs()]
        self._outputs = base.namedtupledict("Outputs", [port.name for port in model.graph.output])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a mapping by name, a list in the model's order, or the only array."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(self._inputs):
                raise InvalidInputError(
                    f"the model has {len(self._inputs)} inputs, but got {len(values)}"
                )
            inputs = dict(zip(self._inputs, values, strict=True))
        return self._outputs(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except LanewiseError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise UnsupportedError(f"the device must be CPU, but it is {quote(device)}")
        return PreparedModel(model)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`inputs` has an array for each input that the node names."""
        names = list(filter(None, node.input))
        if len(names) != len(inputs):
            raise InvalidInputError(f"the node has {len(names)} inputs, but got {len(inputs)}")
        feeds = dict(zip(names, map(np.asarray, inputs), strict=True))
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", NEWEST_OPSET))
        graph = helper.make_graph([node], "node", ports, results)
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device).run(feeds)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
