"""Single layers drawn at random, of the kinds and sizes that real models have."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks.drawn_files import Node, as_onnx, as_tflite

_MOST_ELEMENTS, _MOST_PRODUCTS = 1 << 21, 1 << 29  # so that no call takes long
_MOST_TAPS = 125
_LONGEST_RESIZED = 450  # beyond this, the peers' float32 coordinates change their answers
_CHANNELS = 1, 3, 4, 8, 16, 24, 32, 40, 64, 96, 128, 144, 256, 512, 960
_SIDES = {1: (50, 300, 1500, 16000), 2: (7, 14, 19, 28, 40, 56, 112, 224), 3: (4, 8, 14, 28)}


@dataclass
class Layer:
    name: str
    suffix: str
    content: bytes
    feeds: dict[str, np.ndarray]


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
            sides = [self._near(self._of(*_SIDES[rank]))] * rank
            sides[-1] += self._of(0, 0, 1, sides[-1] // 2)
            shape = self._of(1, 1, 1, 2, 8), self._of(*_CHANNELS), *sides
            if math.prod(shape) <= _MOST_ELEMENTS:
                return self._normal(*shape)

    def _rows(self) -> np.ndarray:
        length = self._near(self._of(2, 4, 10, 24, 64, 100, 384, 768, 1000, 4096, 32000, 150000))
        counts = [n for n in (1, 3, 16, 128, 1000, 20000) if n * length <= _MOST_ELEMENTS]
        return self._normal(self._near(self._of(*counts)), length)

    def _near(self, size: int) -> int:
        """Half of all sizes are not round."""
        return self._of(size, round(size * self._random.uniform(0.75, 1.25)))

    def _tensor(self) -> np.ndarray:
        """Rows, an image or a batch of sequences."""
        return self._of(self._rows, self._rows, self._image, lambda: self._image(1))()

    def _along(self, operator: str, x: np.ndarray, *more: Any, **attributes: Any) -> Node:
        free = (0, 2, 3) if x.ndim == 4 else self._of((0,), range(x.ndim))
        return Node(operator, [x, *more], attributes, free=free)

    def _typed(self, x: np.ndarray, *others: type) -> np.ndarray:
        """Three in four stay float32."""
        dtype = self._of(*[np.float32] * 3, self._of(*others))
        return x.astype(dtype) if np.dtype(dtype).kind == "f" else (abs(x) * 20).astype(dtype)

    def _data(self) -> np.ndarray:
        """For operators that only move elements."""
        return self._typed(self._tensor(), np.int64, np.int32, np.uint8, np.float16)

    def _axis(self, x: np.ndarray) -> int:
        return self._of(x.ndim - 1, x.ndim - 1, 1, int(self._random.integers(x.ndim)))

    def _spatial(self, operator: str, inputs: list[Any], **attributes: Any) -> Node:
        free = 0, *range(2, inputs[0].ndim)
        is_float = inputs[0].dtype == np.float32
        return Node(operator, inputs, attributes, free=free, quantizable=is_float)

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

    def pooling(self) -> Node | None:
        x = self._image(rank := self._of(1, 2, 2, 2, 2, 3))
        operator = self._of(*["MaxPool", "AveragePool"] * 4, "LpPool")
        size, stride = self._of(
            *[(2, 2), (2, 2), (3, 2), (3, 2), (3, 1), (3, 3), (4, 4), (5, 1), (9, 1), (0, 0)],
            self._of((2, 1), (5, 2), (5, 3), (7, 1), (7, 7), (8, 8), (13, 1), (1, 2)),
        )
        if not size:
            return self._spatial(f"Global{operator}", [x])
        if size > min(x.shape[2:]) or size**rank > _MOST_TAPS:
            return None
        sizes, strides = [size] * rank, [stride] * rank
        if rank > 1 and self._of(*[False] * 7, True):  # along time or frequency alone
            sizes[axis := self._of(0, -1)] = strides[axis] = 1
        is_padded = stride < size and self._of(True, True, True, False)
        pads = [(n - 1) // 2 * is_padded for n in sizes]
        how: dict[str, Any] = {"kernel_shape": sizes, "strides": strides, "pads": pads * 2}
        rare = {"count_include_pad": 1} if operator == "AveragePool" else {}
        if operator == "MaxPool" and 2 * size < min(x.shape[2:]):
            rare = {"dilations": [2] * rank}
        how |= self._of({}, {}, {}, {}, rare, {"ceil_mode": 1} if size >= stride else {})
        node = self._spatial(operator, [x], **how)
        has_indices = operator == "MaxPool" and self._of(*[False] * 7, True)
        return replace(node, outputs=2, quantizable=False) if has_indices else node

    def resize(self) -> Node | None:
        rank = self._of(*[2] * 6, 1, 3)
        x, scale = self._image(rank), self._of(0.25, 0.5, 0.7, 1.5, 2, 2, 2, 4, 8)
        sizes = np.int64([*x.shape[:2], *(max(int(side * scale), 2) for side in x.shape[2:])])
        if sizes.prod() > _MOST_ELEMENTS or max(x.shape[2:]) > _LONGEST_RESIZED:
            return None
        mode = self._of(
            "nearest", "nearest", "linear", "linear", "cubic" if rank == 2 else "linear"
        )
        transform = self._of("half_pixel", "asymmetric" if mode == "nearest" else "align_corners")
        how: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": transform}
        x = self._typed(x, np.uint8) if mode != "cubic" and rank == 2 else x
        how |= {"nearest_mode": "floor"} if transform == "asymmetric" else {}
        if scale < 1 and transform == "half_pixel" and mode != "nearest" and rank == 2:
            how["antialias"] = self._of(0, 1)
        by = [np.float32([1, 1, *[scale] * rank])] if scale % 1 == 0 else [None, sizes]
        return self._spatial("Resize", [x, None, *by], **how)

    def product(self) -> Node | None:
        rows = self._of(1, 2, 5, 8, 32, 197, 1024)
        depth, columns = (self._of(10, 64, 100, 384, 768, 2048) for _ in range(2))
        if rows * depth * columns > _MOST_PRODUCTS:
            return None
        weights = self._normal(depth, columns) / np.float32(math.sqrt(depth))
        fed = self._of([0], [0], [0, 1])
        return Node("MatMul", [self._normal(rows, depth), weights], fed=fed, quantizable=fed == [0])

    def gather(self) -> Node | None:
        x, count = self._data(), self._of(1, 10, 300, 5000)
        axis = self._of(0, self._axis(x))
        if x.size // x.shape[axis] * count > _MOST_ELEMENTS:
            return None
        operator = self._of("Gather", "Gather", "Gather", "GatherElements", "GatherND")
        if operator == "GatherND":
            places = self._random.integers(x.shape[: axis + 1], size=(count, axis + 1))
            return Node(operator, [x, places], fed=[0, 1])
        shape = [count] if operator == "Gather" else [*x.shape[:axis], count, *x.shape[axis + 1 :]]
        places = self._random.integers(x.shape[axis], size=shape)
        return Node(operator, [x, places], {"axis": axis}, self._of([0], [1], [0, 1]))

    def transpose(self) -> Node | None:
        x = self._of(self._data, self._image, lambda: self._image(3))()
        usual = [0, *range(2, x.ndim), 1], [0, 2, 1, *range(3, x.ndim)]
        order = self._random.permutation(x.ndim).tolist()
        order = self._of(order, order, *usual) if x.ndim > 2 else [1, 0]
        if order == sorted(order):
            return None
        if self._of(True, False):  # the way back, such as from a few channels that come last
            x, order = np.ascontiguousarray(x.transpose(order)), np.argsort(order).tolist()
        return replace(self._along("Transpose", x, perm=order), quantizable=x.dtype == np.float32)

    def movement(self) -> Node | None:
        axis = self._axis(x := self._data())
        length, axes = x.shape[axis], np.int64([axis])
        operator = self._of(*["Concat", "Pad", "Slice"] * 2, "Split", "Tile", "Expand", "Blocks")
        if operator == "Concat":
            parts = [x, *[x.take(range(self._of(1, length)), axis)] * self._of(1, 1, 3)]
            return Node(operator, parts, {"axis": axis}, range(len(parts)), free=())
        if operator == "Pad":
            width = min(self._of(1, 1, 3, 16), *(n - 1 for n in x.shape[2:] or x.shape[1:]))
            pads = [width * (n >= min(2, x.ndim - 1)) for n in range(x.ndim)] * 2
            mode = self._of("constant", "constant", "reflect", "edge")
            return self._along(operator, x, np.int64(pads), mode=mode)
        if operator == "Slice":
            ends = (0, length, 2), (length // 2, length, 1), (0, 1, 1), (-1, -length - 1, -1)
            start, stop, step = np.int64(self._of(*ends))[:, None]
            return self._along(operator, x, start, stop, axes, step)
        if operator == "Split" and length >= 2:
            parts = np.int64([length // 2, length - length // 2])
            return Node(operator, [x, parts], {"axis": axis}, outputs=2, free=())
        if operator in ("Tile", "Expand") and 3 * x.size <= _MOST_ELEMENTS:
            if operator == "Expand":
                return Node(operator, [x.take([0], axis), np.int64(x.shape)], free=())
            return self._along(operator, x, np.where(np.arange(x.ndim) == axis, 3, 1))
        if operator == "Blocks" and x.ndim == 4 and x.dtype == np.float32:
            block = self._of(2, 2, 4)
            if x.shape[1] % block**2 == 0:
                return self._along("DepthToSpace", x, blocksize=block, mode=self._of("DCR", "CRD"))
            whole = x[..., : x.shape[2] // block * block, : x.shape[3] // block * block]
            return self._along("SpaceToDepth", whole.copy(), blocksize=block)
        return None

    def regions(self) -> Node | None:
        x, count, bins = self._image()[:1], self._of(1, 10, 100, 1000), self._of(7, 7, 14)
        if count * x.shape[1] * bins**2 > _MOST_ELEMENTS:
            return None
        corners = self._random.uniform(0, 0.6, (count, 2))
        ends = corners + self._random.uniform(0.05, 0.4, corners.shape)
        boxes = np.concatenate([corners, ends], axis=-1, dtype=np.float32) * x.shape[2]
        how = {"output_height": bins, "output_width": bins, "sampling_ratio": self._of(0, 2)}
        return Node("RoiAlign", [x, boxes, np.zeros(count, np.int64)], how, [0, 1], free=(2, 3))

    def normalisation(self) -> Node:
        kind = self._of("Layer", "Layer", "RMS", "Lp", "Instance", "Group", "Batch")
        if kind in ("Layer", "RMS", "Lp"):
            x = self._rows()
            parameters = self._normal({"Layer": 2, "RMS": 1, "Lp": 0}[kind], x.shape[1])
            return Node(f"{kind}Normalization", [x, *parameters])
        x = self._image()
        parameters = abs(self._normal(4 if kind == "Batch" else 2, x.shape[1]))
        groups = {"num_groups": math.gcd(x.shape[1], self._of(8, 32))} if kind == "Group" else {}
        return self._along(f"{kind}Normalization", x, *parameters, **groups)

    def suppression(self) -> Node:
        count = self._of(10, 100, 1000, 8400)
        corners = self._random.uniform(0, 40, (1, count, 2))
        ends = corners + self._random.uniform(2, 10, corners.shape)
        boxes = np.concatenate([corners, ends], axis=-1, dtype=np.float32)
        limits = np.int64([100]), np.float32([0.5]), np.float32([self._of(0, 1.5, 3)])
        scores = self._normal(1, self._of(1, 4, 80), count)
        return Node("NonMaxSuppression", [boxes, scores, *limits], fed=[0, 1], free=(1,))

    def grid_sample(self) -> Node:
        x = self._image()
        grid = self._normal(len(x), *x.shape[2:], 2) / 2
        if self._of(True, False):  # a flow field, which moves each pixel a little
            rows, columns = (np.linspace(-1, 1, side, dtype=np.float32) for side in x.shape[2:])
            grid = grid / 20 + np.stack(np.meshgrid(columns, rows), axis=-1)
        how = {
            "mode": self._of("linear", "linear", "linear", "nearest"),
            "padding_mode": self._of("zeros", "zeros", "border", "reflection"),
            "align_corners": self._of(0, 1),
        }
        return Node("GridSample", [x, grid], how, [0, 1], free=(2, 3))

    def softmax(self) -> Node:
        x, operator = self._tensor(), self._of("Softmax", "LogSoftmax", "Hardmax")
        node = self._along(operator, x, axis=self._axis(x))
        return replace(node, quantizable=operator != "Hardmax")

    def top_k(self) -> Node:
        axis = self._axis(x := self._typed(self._tensor(), np.float64, np.int64, np.int32))
        k = np.int64([min(self._of(1, 2, 5, 50, 300), x.shape[axis])])
        return replace(self._along("TopK", x, k, axis=axis, largest=self._of(1, 1, 0)), outputs=2)

    def reduction(self) -> Node:
        x = self._tensor()
        name = self._of("Sum", "Max", "Min", "Mean", "Mean", "L2", "Prod", "LogSumExp", "ArgMax")
        name = self._of(*[name] * 9, "CumSum")
        if name in ("Sum", "Max", "Min", "ArgMax", "CumSum"):
            x = self._typed(x, np.float64, np.int32, *[np.int64] * (name != "ArgMax"))
        if name == "CumSum":
            return self._along(name, x, np.array(self._axis(x)))
        if name == "ArgMax":
            return self._along(name, x, axis=self._axis(x))
        several = [[2, 3], [0, 2, 3]] if x.ndim == 4 else []
        axes = np.int64(self._of([self._axis(x)], [self._axis(x)], [*range(x.ndim)], *several))
        node = self._along(f"Reduce{name}", 1 + x / 1000 if name == "Prod" else x, axes)
        return replace(node, quantizable=name in ("Max", "Mean") and x.dtype == np.float32)

    def scatter(self) -> Node:
        axis = self._axis(x := self._tensor())
        count = max(x.shape[axis] // self._of(1, 4, 100), 1)
        how = {"reduction": self._of("none", "add", "max")}
        # Without a reduction, the standard allows only one update for each place.
        if self._of(True, False):
            count = max(math.prod(x.shape[: axis + 1]) // self._of(1, 4, 100), 1)
            flat = self._random.permutation(math.prod(x.shape[: axis + 1]))[:count]
            places = np.stack(np.unravel_index(flat, x.shape[: axis + 1]), axis=-1)
            updates = self._normal(count, *x.shape[axis + 1 :])
            return Node("ScatterND", [x, places, updates], how, [0, 1, 2])
        places = self._random.random(x.shape).argsort(axis).take(range(count), axis)
        inputs = [x, places, self._normal(*places.shape)]
        return Node("ScatterElements", inputs, how | {"axis": axis}, [0, 1, 2])

    def range(self) -> Node:
        dtype, count = self._of(np.int64, np.int32, np.float32), self._of(10, 512, 20000, 1000000)
        bounds = [np.array(bound, dtype) for bound in (2, 2 + 3 * self._near(count), 3)]
        return Node("Range", bounds, fed=[0, 1, 2], free=())


KINDS: dict[str, Callable[[Draw], Node | None]] = {
    name: method for name, method in vars(Draw).items() if not name.startswith("_")
}


def _described(node: Node) -> str:
    words = [str(node.inputs[0].dtype).replace("float32", "")]
    for number, x in enumerate(node.inputs):
        if x is not None and x.size <= 4 and x.ndim <= 1 and (number or not x.ndim):
            is_weight = node.operator.endswith(("Conv", "ConvTranspose", "Normalization"))
            words.append("" if is_weight else str(x.tolist()))
        elif x is not None and number < 2 and (x.ndim > 1 or node.operator == "Gather"):
            words.append("x".join(map(str, x.shape)))
    for key, value in node.attributes.items():
        first = value[0] if key in ("strides", "dilations", "kernel_shape") else value
        first = value if key == "kernel_shape" and len(set(value)) > 1 else first
        if key != "pads" and (first != 1 or key in ("axis", "antialias")):
            words.append(first if isinstance(first, str) else f"{key}={first}")
    words.append("indices" * (node.operator == "MaxPool" and node.outputs == 2))
    return " ".join([node.operator, *(word.replace(" ", "") for word in words if word)])


def draw(seed: int, number: int, kinds: Sequence[str]) -> Layer:
    """The layer of this number, which does not depend on the ones before it."""
    drawing, choices = Draw([seed, number]), np.random.default_rng([seed, number, 1])
    # Convolutions take most of a model's time, and have the most attributes.
    shares = np.array([4 if kind == "convolution" else 1 for kind in kinds])
    kind = KINDS[choices.choice(kinds, p=shares / shares.sum())]
    while (node := kind(drawing)) is None:
        pass
    symbolic, quantized, is_tflite = choices.random(3) < (0.5, 0.25, 0.3)
    quantized &= node.quantizable
    made = as_tflite(node, quantized) if is_tflite else None
    notes = ["TFLite"] if made else ["symbolic"] if symbolic else []
    name = " ".join([str(number), _described(node), *notes, *["8-bit"] * bool(quantized)])
    suffix = ".tflite" if made else ".onnx"
    return Layer(name, suffix, *(made or as_onnx(node, symbolic, quantized)))
