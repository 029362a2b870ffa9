"""A drawn layer as an ONNX or a TFLite file, in floats or in 8 bits."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

from tests.support import tflite_helpers as lite

_STEP = 1 / 32  # of quantized activations
_REDUCERS = {
    "ReduceSum": "SUM",
    "ReduceMean": "MEAN",
    "ReduceMax": "REDUCE_MAX",
    "ReduceMin": "REDUCE_MIN",
    "ReduceProd": "REDUCE_PROD",
    "GlobalAveragePool": "MEAN",
}
File = tuple[bytes, dict[str, np.ndarray]]  # a model, and its inputs


@dataclass
class Node:
    """An ONNX node. The inputs that are not `fed` are constants."""

    operator: str
    inputs: list[np.ndarray | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    fed: Sequence[int] = (0,)
    outputs: int = 1
    free: Sequence[int] = (0,)  # the axes of its first input that a model may leave symbolic
    quantizable: bool = False


def _codes(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # With all 8 bits, onnxruntime saturates on processors without VNNI.
    scale = np.abs(weights).max() / np.float32(63)
    return np.rint(weights / scale).astype(np.int8), scale


def as_onnx(node: Node, symbolic: bool, quantized: bool) -> File:
    values = {f"x{number}": x for number, x in enumerate(node.inputs) if x is not None}
    used = [f"x{number}" if x is not None else "" for number, x in enumerate(node.inputs)]
    fed, made = (
        [used[number] for number in node.fed],
        [f"y{number}" for number in range(node.outputs)],
    )
    outputs, before, after = made, [], []
    if quantized:  # the QDQ format, with integers at both ends
        values |= {"step": np.float32(_STEP), "zero": np.uint8(128)}
        values["x0"] = np.clip(np.rint(values["x0"] / _STEP) + 128, 0, 255).astype(np.uint8)
        steps = {"x0": ["step", "zero"]}
        if node.operator.startswith(("Conv", "MatMul")):
            values["x1"], values["step1"] = _codes(values["x1"])
            values["zero1"], steps["x1"] = np.int8(0), ["step1", "zero1"]
        if node.operator.startswith("Conv"):
            values["step2"], steps["x2"] = values["step"] * values["step1"], ["step2"]
            values["x2"] = np.rint(values["x2"] / values["step2"]).astype(np.int32)
        before = [helper.make_node("DequantizeLinear", [x, *steps[x]], [x + "f"]) for x in steps]
        if node.operator == "Softmax":
            values |= {"step_y": np.float32(1 / 256), "zero_y": np.uint8(0)}
        codes = ["step_y", "zero_y"] if "step_y" in values else ["step", "zero"]
        after = [helper.make_node("QuantizeLinear", ["y0", *codes], outputs := ["codes"])]
        used = [name + "f" if name in steps else name for name in used]
    ports = []
    for name in fed:
        free = node.free if symbolic and name == "x0" else ()
        shape = [f"n{axis}" if axis in free else n for axis, n in enumerate(values[name].shape)]
        dtype = helper.np_dtype_to_tensor_dtype(values[name].dtype)
        ports.append(helper.make_tensor_value_info(name, dtype, shape))
    graph = helper.make_graph(
        [*before, helper.make_node(node.operator, used, made, **node.attributes), *after],
        "layer",
        ports,
        [ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(x), n) for n, x in values.items() if n not in fed],
    )
    opset = helper.make_opsetid("", 23 if node.operator == "RMSNormalization" else 21)
    model = helper.make_model(graph, ir_version=10, opset_imports=[opset])
    return model.SerializeToString(), {name: values[name] for name in fed}


def _parameters(x: lite.T, weights: np.ndarray, bias: np.ndarray) -> list[lite.T]:
    if x.scale is None:
        return [x, lite.const(weights, "float32"), lite.const(bias, "float32")]
    codes, scale = _codes(weights)
    step = scale * _STEP
    return [x, lite.const(codes, "int8", scale), lite.const(np.rint(bias / step), "int32", step)]


def _image_builtin(node: Node, x: lite.T) -> lite.Op | None:
    """With the channels last and SAME padding."""
    (batch, *sides, channels), others, given = x.shape, node.inputs[1:], node.attributes
    if node.operator == "Resize" and given["mode"] != "cubic" and not given.get("antialias"):
        sides = (others[2][2:] if others[1] is None else sides * others[1][2:]).astype(int)
        name, table = "RESIZE_BILINEAR", "ResizeBilinear"
        if given["mode"] == "nearest":
            name, table = "RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"
        transform = given["coordinate_transformation_mode"]
        how = {"half_pixel_centers": transform == "half_pixel"}
        how["align_corners"] = transform == "align_corners"
        return lite.op(
            name, [x, lite.const(sides)], x.like([batch, *sides, channels]), table, **how
        )
    if node.operator in ("DepthToSpace", "SpaceToDepth"):
        block = given["blocksize"]
        is_deep = node.operator == "DepthToSpace"
        grown = [side * block if is_deep else side // block for side in sides]
        out = x.like([batch, *grown, np.prod(sides) * channels // np.prod(grown)])
        name = "DEPTH_TO_SPACE" if is_deep else "SPACE_TO_DEPTH"
        return lite.op(name, [x], out, node.operator, block_size=block)
    if node.operator not in ("Conv", "MaxPool", "AveragePool") or len(set(given["strides"])) > 1:
        return None
    stride, maps = given["strides"][0], len(others[0]) if others else channels
    out = x.like([batch, *(-(-side // stride) for side in sides), maps])
    window = {"padding": "SAME", "stride_h": stride, "stride_w": stride}
    if node.operator != "Conv":
        window |= zip(["filter_height", "filter_width"], given["kernel_shape"], strict=True)
        name = "MAX_POOL_2D" if node.operator == "MaxPool" else "AVERAGE_POOL_2D"
        return lite.op(name, [x], out, "Pool2D", **window)
    window |= dict.fromkeys(["dilation_h_factor", "dilation_w_factor"], given["dilations"][0])
    name, table, order = "CONV_2D", "Conv2D", (0, 2, 3, 1)
    if 1 < given["group"] == maps == channels:
        name, table, order = "DEPTHWISE_CONV_2D", "DepthwiseConv2D", (1, 2, 3, 0)
        window["depth_multiplier"] = 1
    inputs = _parameters(x, others[0].transpose(order), others[1])
    return lite.op(name, inputs, out, table, **window)


def _builtin(node: Node, x: lite.T) -> lite.Op | None:
    operator, others, given, shape = node.operator, node.inputs[1:], node.attributes, x.shape
    axis, last = given.get("axis"), len(shape) - 1
    if operator == "MatMul" and len(node.fed) == 1:
        inputs = _parameters(x, others[0].T, np.zeros(columns := others[0].shape[1]))
        return lite.op("FULLY_CONNECTED", inputs, x.like([shape[0], columns]), "FullyConnected")
    if operator in _REDUCERS:
        axes = others[0] if others else range(1, last)
        out = x.like([1 if number in axes else size for number, size in enumerate(shape)])
        return lite.op(_REDUCERS[operator], [x, lite.const(axes)], out, "Reducer", keep_dims=True)
    if operator == "Transpose":
        out = x.like([shape[number] for number in given["perm"]])
        return lite.op("TRANSPOSE", [x, lite.const(given["perm"])], out)
    if operator == "Pad" and given["mode"] != "edge":
        pads = lite.const(others[0].reshape(2, -1).T)
        out = x.like(shape + pads.data.sum(1))
        if given["mode"] == "constant":
            return lite.op("PAD", [x, pads], out)
        return lite.op("MIRROR_PAD", [x, pads], out, "MirrorPad")
    if operator == "Tile":
        return lite.op("TILE", [x, lite.const(others[0])], x.like(shape * others[0]))
    if operator == "CumSum":
        return lite.op("CUMSUM", [x, lite.const(others[0])], x.like(), "Cumsum")
    if operator == "Gather":
        out = x.like([*shape[:axis], len(others[0]), *shape[axis + 1 :]])
        return lite.op("GATHER", [x, lite.const(others[0])], out, "Gather", axis=axis)
    if operator == "ArgMax":
        out = lite.T("int32", (*shape[:axis], *shape[axis + 1 :]))
        kind = lite.schema("TensorType").INT32
        return lite.op("ARG_MAX", [x, lite.const(axis)], out, "ArgMax", output_type=kind)
    if operator == "LpNormalization":
        return lite.op("L2_NORMALIZATION", [x], x.like(), "L2Norm")
    if operator == "Softmax" and axis == last:
        out = lite.T("int8", shape, 1 / 256, -128) if x.scale else x.like()
        return lite.op("SOFTMAX", [x], out, "Softmax", beta=1.0)
    if operator == "LogSoftmax" and axis == last:
        return lite.op(
            "LOG_SOFTMAX", [x], lite.T("int8", shape, 1 / 16, 127) if x.scale else x.like()
        )
    if operator == "TopK" and axis == last and given["largest"]:
        best = *shape[:-1], others[0][0]
        return lite.op("TOPK_V2", [x, lite.const(best[-1])], [x.like(best), lite.T("int32", best)])
    return _image_builtin(node, x) if last == 3 else None


def as_tflite(node: Node, quantized: bool) -> File | None:
    """The node's counterpart, if it has one."""
    x = node.inputs[0]
    if x.dtype in (np.float16, np.float64) or (x.dtype == np.uint8 and node.operator == "Resize"):
        return None
    if node.operator.endswith(("Conv", "Pool", "Resize", "ToSpace", "ToDepth")):
        x = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    if quantized:
        x = np.clip(np.rint(x / _STEP), -128, 127).astype(np.int8)
    builtin = _builtin(node, lite.T(x.dtype.name, x.shape, _STEP if quantized else None))
    return builtin and (lite.content(lite.graph(builtin)), {"x0": x})
