"""Single layers drawn at random, of the kinds and sizes that real models have."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

from tests.support import tflite_helpers as lite

_MOST_ELEMENTS, _MOST_PRODUCTS = 1 << 21, 1 << 29  # so that no call takes long
_CHANNELS = 1, 3, 4, 8, 16, 24, 32, 40, 64, 96, 128, 144, 256, 512, 960
_SIDES = {1: (50, 300, 1500, 16000), 2: (7, 14, 19, 28, 40, 56, 112, 224), 3: (4, 8, 14, 28)}
_STEP = 1 / 32  # of quantized activations


@dataclass
class Layer:
    name: str
    suffix: str
    content: bytes
    feeds: dict[str, np.ndarray]


@dataclass
class Node:
    """An ONNX node. Its first `fed` inputs are the model's, and the others are constants."""

    operator: str
    inputs: list[np.ndarray | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    fed: int = 1
    outputs: int = 1
    free: Sequence[int] = (0,)  # the axes of its first input that a model may leave symbolic
    quantizable: bool = False


class Draw:
    """Each public method draws one kind of layer, or None if it came out too large."""

    def __init__(self, seed: Sequence[int]) -> None:
        self._random = np.random.default_rng(seed)

    def _of(self, *choices: Any) -> Any:
        return choices[self._random.integers(len(choices))]

    def _normal(self, *shape: int) -> np.ndarray:
        return self._random.standard_normal(shape, np.float32)

    def _image(self, rank: int = 2) -> np.ndarray:
        while True:
            sides = [self._of(*_SIDES[rank])] * rank
            sides[-1] += self._of(0, 0, 1, sides[-1] // 2)
            shape = self._of(1, 1, 1, 2, 8), self._of(*_CHANNELS), *sides
            if math.prod(shape) <= _MOST_ELEMENTS:
                return self._normal(*shape)

    def _rows(self) -> np.ndarray:
        length = self._of(2, 10, 64, 100, 384, 768, 1000, 4096, 32000)
        counts = [n for n in (1, 3, 16, 128, 1000, 20000) if n * length <= _MOST_ELEMENTS]
        return self._normal(self._of(*counts), length)

    def _spatial(self, operator: str, inputs: list[Any], **attributes: Any) -> Node:
        free = 0, *range(2, inputs[0].ndim)
        return Node(operator, inputs, attributes, free=free, quantizable=True)

    def convolution(self, transposed: bool = False, depthwise: bool = False) -> Node | None:
        rank = self._of(1, 2, 2, 2, 2, 3)
        x = self._image(rank)
        channels, size = x.shape[1], self._of(1, 3, 3, 3, 5, 7) + (transposed and self._of(0, 1))
        stride = self._of(2, 2, 1) if transposed else self._of(1, 1, 2)
        dilation = self._of(1, 1, 1, 2, 6, 24) if stride == 1 and size > 1 else 1
        groups = channels if depthwise else math.gcd(channels, self._of(1, 1, 1, 2, 8, 32))
        maps = channels if depthwise else groups * max(self._of(*_CHANNELS) // groups, 1)
        positions = x.size // channels * (1 if transposed else stride**-rank)
        shape = (channels, maps // groups) if transposed else (maps, channels // groups)
        weights = math.prod(shape) * size**rank
        results = positions * maps * (stride**rank if transposed else 1)
        if positions * weights > _MOST_PRODUCTS or max(results, weights) > _MOST_ELEMENTS:
            return None
        filters = self._normal(*shape, *[size] * rank) / np.float32(math.sqrt(weights / maps))
        return self._spatial(
            "ConvTranspose" if transposed else "Conv",
            [x, filters, self._normal(maps)],
            strides=[stride] * rank,
            dilations=[dilation] * rank,
            pads=[(size - 1) // 2 * dilation] * 2 * rank,
            group=groups,
        )

    def depthwise(self) -> Node | None:
        return self.convolution(depthwise=True)

    def transposed_convolution(self) -> Node | None:
        return self.convolution(transposed=True)

    def pooling(self) -> Node:
        rank = self._of(1, 2, 2, 2, 3)
        size, stride = self._of((2, 2), (3, 2), (3, 1), (5, 1))
        return self._spatial(
            self._of("MaxPool", "AveragePool"),
            [self._image(rank)],
            kernel_shape=[size] * rank,
            strides=[stride] * rank,
            pads=[(size - 1) // 2] * 2 * rank,
        )

    def resize(self) -> Node | None:
        x, scale = self._image(), self._of(0.5, 2, 2, 4)
        if x.size * scale**2 > _MOST_ELEMENTS:
            return None
        scales = np.float32([1, 1, scale, scale])
        return self._spatial("Resize", [x, None, scales], mode=self._of("nearest", "linear"))

    def product(self) -> Node | None:
        rows = self._of(1, 2, 5, 8, 32, 197, 1024)
        depth, columns = (self._of(10, 64, 100, 384, 768, 2048) for _ in range(2))
        if rows * depth * columns > _MOST_PRODUCTS:
            return None
        weights = self._normal(depth, columns) / np.float32(math.sqrt(depth))
        fed = self._of(1, 1, 2)
        return Node("MatMul", [self._normal(rows, depth), weights], fed=fed, quantizable=fed == 1)

    def gather(self) -> Node | None:
        x, axis, count = self._rows(), self._of(0, 1), self._of(1, 10, 300, 5000)
        if x.size // x.shape[axis] * count > _MOST_ELEMENTS:
            return None
        return Node(
            "Gather", [x, self._random.integers(x.shape[axis], size=count)], {"axis": axis}, 2
        )

    def transpose(self) -> Node:
        order = self._of([0, 2, 3, 1], [0, 3, 1, 2], [0, 2, 1, 3], [0, 1, 3, 2], [2, 3, 0, 1])
        return Node("Transpose", [self._image()], {"perm": order}, free=(0, 2, 3))

    def normalisation(self) -> Node:
        if self._of(True, False):
            x = self._rows()
            return Node("LayerNormalization", [x, *self._normal(2, x.shape[1])])
        x = self._image()
        return Node("InstanceNormalization", [x, *self._normal(2, x.shape[1])], free=(0, 2, 3))

    def suppression(self) -> Node:
        count = self._of(10, 100, 1000, 8400)
        corners = self._random.uniform(0, 40, (1, count, 2))
        ends = corners + self._random.uniform(2, 10, corners.shape)
        boxes = np.concatenate([corners, ends], axis=-1, dtype=np.float32)
        limits = np.int64([100]), np.float32([0.5]), np.float32([self._of(0, 1.5, 3)])
        scores = self._normal(1, self._of(1, 4, 80), count)
        return Node("NonMaxSuppression", [boxes, scores, *limits], fed=2, free=(1,))

    def grid_sample(self) -> Node:
        x = self._image()
        grid = self._normal(len(x), *x.shape[2:], 2) / 2
        padding = self._of("zeros", "border")
        return Node("GridSample", [x, grid], {"padding_mode": padding}, 2, free=(2, 3))

    def softmax(self) -> Node:
        operator = self._of("Softmax", "LogSoftmax", "Hardmax")
        return Node(operator, [self._rows()], {"axis": self._of(1, 1, 0)})

    def top_k(self) -> Node:
        x = self._rows()
        return Node("TopK", [x, np.int64([min(self._of(1, 5, 50), x.shape[1])])], outputs=2)

    def reduction(self) -> Node:
        operator = self._of("ReduceSum", "ReduceMax", "ReduceMean", "ReduceL2")
        axes = np.int64(self._of([1], [3], [2, 3], [0, 2, 3]))
        return Node(operator, [self._image(), axes], free=(0, 2, 3))

    def scatter(self) -> Node:
        x = self._rows()
        count = max(x.shape[1] // self._of(1, 4, 100), 1)
        places = self._random.integers(x.shape[1], size=(len(x), count))
        attributes = {"axis": 1, "reduction": self._of("add", "max")}
        return Node("ScatterElements", [x, places, self._normal(*places.shape)], attributes, 3)


def _codes(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # With all 8 bits, onnxruntime saturates on processors without VNNI.
    scale = np.abs(weights).max() / np.float32(63)
    return np.rint(weights / scale).astype(np.int8), scale


def _onnx(node: Node, symbolic: bool, quantized: bool) -> tuple[bytes, dict[str, np.ndarray]]:
    values = {f"x{number}": x for number, x in enumerate(node.inputs) if x is not None}
    used = [f"x{number}" if x is not None else "" for number, x in enumerate(node.inputs)]
    fed, made = used[: node.fed], [f"y{number}" for number in range(node.outputs)]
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
        after = [helper.make_node("QuantizeLinear", ["y0", "step", "zero"], outputs := ["codes"])]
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
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return model.SerializeToString(), {name: values[name] for name in fed}


def _tflite(node: Node, quantized: bool) -> tuple[bytes, dict[str, np.ndarray]] | None:
    """The node's counterpart, with the channels last and SAME padding, if it has one."""
    x, *others = node.inputs
    given = node.attributes
    if x.ndim == 4:
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1))

    def activations(*shape: int) -> lite.T:
        return lite.T("int8", shape, _STEP) if quantized else lite.T("float32", shape)

    def parameters(weights: np.ndarray, bias: np.ndarray) -> list[lite.T]:
        if not quantized:
            return [lite.const(weights, "float32"), lite.const(bias, "float32")]
        codes, scale = _codes(weights)
        step = scale * _STEP
        return [lite.const(codes, "int8", scale), lite.const(np.rint(bias / step), "int32", step)]

    source = activations(*x.shape)
    if node.operator == "MatMul" and node.fed == 1:
        columns = others[0].shape[1]
        inputs = [source, *parameters(others[0].T, np.zeros(columns))]
        op = lite.op("FULLY_CONNECTED", inputs, activations(len(x), columns), "FullyConnected")
    elif x.ndim != 4:
        return None
    elif node.operator == "Resize":
        sides = [int(side * others[1][2]) for side in x.shape[1:3]]
        method = {"nearest": "NearestNeighbor", "linear": "Bilinear"}[given["mode"]]
        name = {"nearest": "RESIZE_NEAREST_NEIGHBOR", "linear": "RESIZE_BILINEAR"}[given["mode"]]
        out = activations(len(x), *sides, x.shape[3])
        op = lite.op(name, [source, lite.const(sides)], out, f"Resize{method}")
    elif node.operator in ("Conv", "MaxPool", "AveragePool"):
        stride = given["strides"][0]
        maps = len(others[0]) if others else x.shape[3]
        out = activations(len(x), *(-(-side // stride) for side in x.shape[1:3]), maps)
        window = {"padding": "SAME", "stride_h": stride, "stride_w": stride}
        if node.operator != "Conv":
            window |= dict.fromkeys(["filter_height", "filter_width"], given["kernel_shape"][0])
            name = "MAX_POOL_2D" if node.operator == "MaxPool" else "AVERAGE_POOL_2D"
            op = lite.op(name, [source], out, "Pool2D", **window)
        else:
            window |= dict.fromkeys(
                ["dilation_h_factor", "dilation_w_factor"], given["dilations"][0]
            )
            name, table, order = "CONV_2D", "Conv2D", (0, 2, 3, 1)
            if 1 < given["group"] == maps == x.shape[3]:
                name, table, order = "DEPTHWISE_CONV_2D", "DepthwiseConv2D", (1, 2, 3, 0)
                window["depth_multiplier"] = 1
            inputs = [source, *parameters(others[0].transpose(order), others[1])]
            op = lite.op(name, inputs, out, table, **window)
    else:
        return None
    fed = np.clip(np.rint(x / _STEP), -128, 127).astype(np.int8) if quantized else x
    return lite.content(lite.graph(op)), {"x0": fed}


KINDS: dict[str, Callable[[Draw], Node | None]] = {
    name: method for name, method in vars(Draw).items() if not name.startswith("_")
}


def draw(seed: int, number: int, kinds: Sequence[str]) -> Layer:
    """The layer of this number, which does not depend on the ones before it."""
    drawing, choices = Draw([seed, number]), np.random.default_rng([seed, number, 1])
    # Convolutions take most of a model's time, and have the most attributes.
    shares = np.array([4 if kind == "convolution" else 1 for kind in kinds])
    kind = KINDS[choices.choice(kinds, p=shares / shares.sum())]
    while (node := kind(drawing)) is None:
        pass
    symbolic, quantized, as_tflite = choices.random(3) < (0.5, 0.25, 0.3)
    quantized &= node.quantizable
    made = _tflite(node, quantized) if as_tflite else None
    notes = ["TFLite"] if made else ["symbolic"] if symbolic else []
    shapes = ["x".join(map(str, x.shape)) for x in node.inputs[:2] if x is not None and x.ndim > 1]
    for key, value in node.attributes.items():
        first = value[0] if key in ("strides", "dilations", "kernel_shape") else value
        if key != "pads" and (first != 1 or key == "axis"):
            shapes.append(f"{key}={first}".replace(" ", ""))
    if node.operator == "Resize" or node.operator.startswith(("Reduce", "TopK")):
        shapes.append(str(node.inputs[-1].tolist()).replace(" ", ""))
    name = " ".join([f"{number}", node.operator, *shapes, *notes, *["8-bit"] * bool(quantized)])
    suffix = ".tflite" if made else ".onnx"
    return Layer(name, suffix, *(made or _onnx(node, symbolic, quantized)))
