"""Random valid graphs with symbolic shapes: optimised, unoptimised and onnxruntime must agree.

All values are small whole numbers in float32, so every order of summation gives the same bits.
"""

import itertools
import random
import re
from typing import NamedTuple

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import lanewise as lw
from fuzzing import guards
from lanewise.formats import files
from lanewise.runtime.settings import Settings
from lanewise.session.loaded import LoadedModel

LENGTHS = [1, 1, 2, 2, 3, 4, 5, 7, 8, 16, 17, 33]
# onnxruntime gives empty results for an ArgMax of nothing, and a window far larger than its axis.
_ONLY_WE_REFUSE = re.compile("no extreme|is larger than axis")


class Value(NamedTuple):
    """Each dimension is a size, or a name that it shares with those known to be equal."""

    name: str
    shape: tuple


def _with(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class Builder:
    """Each `step_` method makes a new value of `x`, or gives None if it cannot."""

    def __init__(self, rng):
        self.rng, self.nodes, self.constants, self.values = rng, [], [], []
        self.numbers = np.random.default_rng(rng.getrandbits(32))
        self._symbols, self._names = (map(f.format, itertools.count()) for f in ("d{}", "t{}"))

    def op(self, operator, *inputs, outputs=1, **attributes):
        names = [next(self._names) for _ in range(outputs)]
        self.nodes.append(helper.make_node(operator, map(self._name, inputs), names, **attributes))
        return names[0] if outputs == 1 else names

    def _name(self, value):
        if isinstance(value, str | Value):
            return getattr(value, "name", value)
        array = np.float32(value) if isinstance(value, float) else np.array(value)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape):
        return self.numbers.integers(-2, 3, shape).astype(np.float32)

    def axis(self, x):
        return self.rng.randrange(len(x.shape))

    def length(self, x, axis):
        return self.op("Shape", x, start=axis, end=axis + 1)

    def changed(self, size, rule):
        return rule(size) if isinstance(size, int) else next(self._symbols)

    def tamed(self, name):
        return self.op("Clip", self.op("Round", name), -60.0, 60.0)

    def partner(self, x, fits):
        return self.rng.choice([x, *(y for y in self.values if y is not x and fits(y.shape))][-4:])

    def broadcastable(self, x):
        def fits(shape):
            pairs = zip(shape[::-1], x.shape[::-1], strict=False)
            return len(shape) <= len(x.shape) and all(a in (b, 1) for a, b in pairs)

        if self.rng.random() < 0.25:
            return self.weights(*(n if isinstance(n, int) else 1 for n in x.shape[self.axis(x) :]))
        return self.partner(x, fits)

    def step_unary(self, x):
        return self.op(self.rng.choice(["Neg", "Abs", "Relu", "Sign", "Identity"]), x), x.shape

    def step_binary(self, x):
        operator = self.rng.choice(["Add", "Sub", "Mul", "Max", "Min"])
        made = self.op(operator, *self.rng.sample([x, self.broadcastable(x)], 2))
        return self.tamed(made) if operator == "Mul" else made, x.shape

    step_binary_again = step_binary_once_more = step_binary

    def step_where(self, x):
        less = self.op("Less", x, self.broadcastable(x))
        return self.op("Where", less, self.broadcastable(x), x), x.shape

    def step_cast(self, x):
        narrow = self.op(
            "Cast", self.op("Clip", x, -60.0, 60.0), to=self.rng.choice([3, 6, 7, 9, 11])
        )
        return self.op("Cast", narrow, to=TensorProto.FLOAT), x.shape

    def step_transpose(self, x):
        order = self.rng.sample(range(len(x.shape)), len(x.shape))
        return self.op("Transpose", x, perm=order), tuple(x.shape[axis] for axis in order)

    step_transpose_again = step_transpose

    def step_reinterpret(self, x):
        turned = self.step_transpose(x)[0]
        return self.op("Reshape", turned, self.op("Shape", x), allowzero=1), x.shape

    def step_merge(self, x):
        if len(x.shape) < 2:
            return self.step_unsqueeze(x)
        op, axis = self.op, self.rng.randrange(len(x.shape) - 1)
        a, b = x.shape[axis : axis + 2]
        both = op("Mul", self.length(x, axis), self.length(x, axis + 1))
        sizes = op("Concat", op("Shape", x, end=axis), both, op("Shape", x, start=axis + 2), axis=0)
        size = (
            a * b
            if isinstance(a, int) and isinstance(b, int)
            else "*".join(sorted(map(str, (a, b))))
        )
        return op("Reshape", x, sizes, allowzero=1), (*x.shape[:axis], size, *x.shape[axis + 2 :])

    def step_divide(self, x):
        """An axis is cut to a multiple of some factor, and becomes two."""
        op, axis, factor = self.op, self.axis(x), self.rng.choice([2, 2, 3, 4])
        count = op("Div", self.length(x, axis), [factor])
        cut = op("Slice", x, [0], op("Mul", count, [factor]), [axis])
        order = self.rng.choice([1, -1])
        parts = (
            op("Shape", x, end=axis),
            *[count, [factor]][::order],
            op("Shape", x, start=axis + 1),
        )
        sizes = [self.changed(x.shape[axis], lambda n: n // factor), factor][::order]
        made = op("Reshape", cut, op("Concat", *parts, axis=0), allowzero=1)
        return made, _with(x.shape, axis, *sizes)

    def step_unsqueeze(self, x):
        axis = self.rng.randint(0, len(x.shape))
        return self.op("Unsqueeze", x, [axis]), (*x.shape[:axis], 1, *x.shape[axis:])

    def step_flip(self, x):
        return self.op("Slice", x, [-1], [-(2**62)], [self.axis(x)], [-1]), x.shape

    def step_slice(self, x):
        rng, axis = self.rng, self.axis(x)
        step = rng.choice([1, 1, 1, 2, 3, -1, -2])
        ends = [rng.choice([0, 0, 1, 2, -3, -20]), rng.choice([2**62, 2**62, -1, 3, 6, 20])]
        start, stop = ends[:: 1 if step > 0 else -1]
        if rng.random() < 0.3:
            other = rng.choice(self.values)
            stop = self.op("Sub", self.length(other, self.axis(other)), [rng.randint(0, 3)])
        made = self.op(
            "Slice", x, [start], stop if isinstance(stop, str) else [stop], [axis], [step]
        )
        return made, _with(x.shape, axis, next(self._symbols))

    def step_concat(self, x):
        axis = self.axis(x)

        def fits(shape):
            return len(shape) == len(x.shape) and _with(shape, axis) == _with(x.shape, axis)

        parts = [x, *(self.partner(x, fits) for _ in range(self.rng.randint(1, 2)))]
        self.rng.shuffle(parts)
        sizes = [part.shape[axis] for part in parts]
        size = sum(sizes) if all(isinstance(n, int) for n in sizes) else next(self._symbols)
        return self.op("Concat", *parts, axis=axis), _with(x.shape, axis, size)

    step_concat_again = step_concat

    def step_rotate(self, x):
        op, axis = self.op, self.axis(x)
        head = op("Div", self.length(x, axis), [self.rng.randint(2, 3)])
        sizes = op("Concat", head, op("Sub", self.length(x, axis), head), axis=0)
        first, second = op("Split", x, sizes, axis=axis, outputs=2)
        return op("Concat", op("Neg", second), first, axis=axis), x.shape

    def step_pad(self, x):
        axis, pads = self.axis(x), [self.rng.randint(0, 3), self.rng.randint(0, 2)]
        mode = self.rng.choice(["constant", "constant", "edge"])
        made = self.op("Pad", x, pads, self.rng.choice([0.0, 3.0]), [axis], mode=mode)
        return made, _with(x.shape, axis, self.changed(x.shape[axis], lambda n: n + sum(pads)))

    def step_tile(self, x):
        axis = self.axis(x)
        made = self.op("Tile", x, _with([1] * len(x.shape), axis, 2))
        return made, _with(x.shape, axis, self.changed(x.shape[axis], lambda n: 2 * n))

    def step_expand(self, x):
        return self.op("Expand", self.broadcastable(x), self.op("Shape", x)), x.shape

    def step_positions(self, x):
        op, axis = self.op, self.axis(x)
        counted = op("Range", 0, op("Squeeze", self.length(x, axis)), 1)
        column = op("Reshape", counted, [-1] + [1] * (len(x.shape) - 1 - axis))
        return op("Add", x, op("Cast", op("Mod", column, 5), to=TensorProto.FLOAT)), x.shape

    def step_reduce(self, x):
        axes = sorted({self.axis(x), self.axis(x)})
        keep = len(axes) == len(x.shape) or self.rng.random() < 0.6
        operator = self.rng.choice(["ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1"])
        shape = tuple(1 if a in axes else n for a, n in enumerate(x.shape) if keep or a not in axes)
        made = self.op(operator, x, axes, keepdims=int(keep))
        return self.tamed(made), shape

    def step_along(self, x):
        op, axis, way = self.op, self.axis(x), self.rng.randrange(5)
        if way == 0:
            return self.tamed(op("CumSum", x, axis, reverse=self.rng.randrange(2))), x.shape
        if way == 1:
            return op("Hardmax", x, axis=axis), x.shape
        if way == 2:
            return op("Cast", op("ArgMax", x, axis=axis), to=1), _with(x.shape, axis, 1)
        if way == 3:
            return op("Sub", x, self.tamed(op("ReduceMax", x, [axis]))), x.shape
        k = op("Min", self.length(x, axis), [3])
        return op("TopK", x, k, axis=axis, outputs=2)[0], _with(x.shape, axis, next(self._symbols))

    def _indices(self, x, axis):
        length = self.op("Max", self.length(x, axis), [1])
        return self.op("Mod", self.op("Cast", x, to=TensorProto.INT64), length)

    def step_gather(self, x):
        axis = self.axis(x)
        if self.rng.random() < 0.5:
            return self.op("GatherElements", x, self._indices(x, axis), axis=axis), x.shape
        picks = self.rng.choice([[0], [-1], [0, -1, 0]])
        return self.op("Gather", x, picks, axis=axis), _with(x.shape, axis, len(picks))

    def step_scatter(self, x):
        axis, reduction = self.axis(x), self.rng.choice(["add", "max", "none"])
        data, updates = (self.partner(x, x.shape.__eq__) for _ in range(2))
        indices = self._indices(x, axis)
        made = self.op("ScatterElements", data, indices, updates, axis=axis, reduction=reduction)
        return self.tamed(made) if reduction == "add" else made, x.shape

    def step_overwrite(self, x):
        rows = self.op("Neg", self.op("Gather", self.partner(x, x.shape.__eq__), [0]))
        return self.op("ScatterND", x, [[-1]], rows), x.shape

    def step_compress(self, x):
        op, axis = self.op, self.axis(x)
        others = [a for a in range(len(x.shape)) if a != axis]
        sums = op("ReduceSum", x, others, keepdims=0) if others else x
        made = op("Compress", x, op("Greater", sums, -3.0), axis=axis)
        return made, _with(x.shape, axis, next(self._symbols))

    def step_product(self, x):
        if isinstance(depth := x.shape[-1], int) and depth:
            columns = self.rng.choice([1, 3, 16, 21, 70])
            made = self.op("MatMul", x, self.weights(depth, columns))
            return self.tamed(made), (*x.shape[:-1], columns)
        if (rank := len(x.shape)) < 2:
            return None
        order = [*range(rank - 2), rank - 1, rank - 2]
        other = self.op("Transpose", self.partner(x, x.shape.__eq__), perm=order)
        return self.tamed(self.op("MatMul", x, other)), (*x.shape[:-1], x.shape[-2])

    def step_window(self, x):
        rng, rank = self.rng, len(x.shape) - 2
        if rank not in (1, 2) or not isinstance(channels := x.shape[1], int) or not channels:
            return None
        kernel = [rng.choice([1, 2, 3, 3, 3, 5])] * rank
        strides = [rng.choice([1, 1, 2])] * rank
        pads = [kernel[0] // 2] * rank + [(kernel[0] - 1) // 2] * rank
        sizes = [n if strides[0] == 1 else next(self._symbols) for n in x.shape[2:]]
        window = {"kernel_shape": kernel, "strides": strides, "pads": pads}
        way, group = rng.randrange(5), rng.choice([1, 1, channels])
        maps = rng.choice([1, 4, 16, 19]) if group == 1 else channels
        if way == 0:
            return self.op("MaxPool", x, **window), (x.shape[0], channels, *sizes)
        if way == 1:
            weights = self.weights(channels, maps // group, *kernel)
            made = self.op("ConvTranspose", x, weights, group=group, **window)
        else:
            weights = self.weights(maps, channels // group, *kernel)
            made = self.op("Conv", x, weights, self.weights(maps), group=group, **window)
        return self.tamed(made), (x.shape[0], maps, *sizes)

    def step_sliding(self, x):
        """Without enough padding, so that an axis may be shorter than its window."""
        rng, rank = self.rng, len(x.shape) - 2
        if rank not in (1, 2):
            return None
        kernel = [rng.choice([2, 3, 3, 5]) for _ in range(rank)]
        window = {"kernel_shape": kernel, "strides": [rng.randint(1, 3) for _ in kernel]}
        window["pads"] = [rng.choice([0, 0, 1]) for _ in kernel * 2]
        way, channels = rng.randrange(4), x.shape[1]
        if way < 2 and isinstance(channels, int) and channels:
            weights = self.weights(channels, channels, *kernel)
            window["dilations"] = [rng.randint(1, 2) for _ in kernel]
            made = self.op(["Conv", "ConvTranspose"][way], x, weights, **window)
        elif way % 2:
            made = self.op("MaxPool", x, ceil_mode=rng.randrange(2), **window)
        else:
            window |= {"ceil_mode": rng.randrange(2), "count_include_pad": rng.randrange(2)}
            made = self.op("Add", self.op("AveragePool", x, **window), 0.013)  # off the halves
        return self.tamed(made), (*x.shape[:2], *(next(self._symbols) for _ in kernel))

    step_sliding_again = step_sliding
    step_window_again = step_window_once_more = step_window

    def step_integers(self, x):
        if not isinstance(x.shape[-1], int) or not x.shape[-1]:
            return None
        op, rng, maps = self.op, self.rng, self.rng.choice([1, 5, 16, 35])
        codes = op("Cast", op("Add", op("Clip", x, -60.0, 60.0), 70.0), to=TensorProto.UINT8)
        weights = np.uint8(self.weights(x.shape[-1], maps) + 100)
        zeros = np.uint8(rng.choice([70, 69])), np.uint8(100)
        made = op("Cast", op("MatMulInteger", codes, weights, *zeros), to=TensorProto.FLOAT)
        return self.tamed(made), (*x.shape[:-1], maps)

    def step_attention(self, x):
        """Scores lie so far apart that it averages the winners; 0.013 keeps that off the halves."""
        if (rank := len(x.shape)) < 2:
            return None
        op, (keys, values) = self.op, (self.partner(x, x.shape.__eq__) for _ in range(2))
        turned = op("Transpose", op("Sign", keys), perm=[*range(rank - 2), rank - 1, rank - 2])
        weights = op("Softmax", op("Mul", op("MatMul", op("Sign", x), turned), 64.0))
        return self.tamed(op("Add", op("MatMul", weights, self.tamed(values)), 0.013)), x.shape

    def step_resize(self, x):
        axis = self.axis(x)
        scales = np.float32(_with([1] * len(x.shape), axis, 2))
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        made = self.op("Resize", x, "", scales, **modes)
        return made, _with(x.shape, axis, self.changed(x.shape[axis], lambda n: 2 * n))

    def step_branch(self, x):
        """The way depends on a length or on the data."""
        op, outer, branches = self.op, self.nodes, {}
        by_length = op("Less", self.length(x, self.axis(x)), [5])
        by_data = op("Less", op("ReduceSum", op("Sign", x)), 0.0)
        for name, step in ("then_branch", self.step_binary), ("else_branch", self.step_flip):
            self.nodes = []
            result = helper.make_tensor_value_info(step(x)[0], TensorProto.FLOAT, None)
            branches[name] = helper.make_graph(self.nodes, name, [], [result])
        self.nodes = outer
        return op("If", self.rng.choice([by_length, by_data]), **branches), x.shape

    def grow(self):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        x = self.rng.choice(self.values[-1:] * 3 + self.values)
        while not (made := self.rng.choice(steps)(x)) or len(made[1]) > 5:
            pass
        self.values.append(Value(*made))


def generate(number, steps=None):
    """A model, and the inputs for several runs."""
    rng = random.Random(number)
    builder, sizes = Builder(rng), ["a", "b", "c", "a", "b", 1, 2, 3, 8, 16]
    shape = [rng.choice(sizes) for _ in range(rng.choice([1, 2, 3, 3, 4, 4]))]
    if len(shape) > 2 and rng.random() < 0.6:
        shape[1] = rng.choice([1, 3, 8, 16, 20])
    inputs = [Value("x", tuple(shape)), Value("y", tuple(shape[rng.randrange(len(shape)) :]))]
    builder.values += inputs[::-1]
    for _ in range(steps or rng.randint(2, 9)):
        builder.grow()
    made = builder.values[2:]
    outputs = dict.fromkeys(v.name for v in [made[-1], *rng.choices(made, k=rng.randrange(3))])
    graph = helper.make_graph(
        builder.nodes,
        "random",
        [helper.make_tensor_value_info(v.name, TensorProto.FLOAT, v.shape) for v in inputs],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        builder.constants,
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    runs = []
    for turn in range(5):
        lengths = {name: rng.choice(LENGTHS[2:] if turn < 3 else LENGTHS) for name in "abc"}
        if turn == 2:
            lengths[rng.choice("abc")] = rng.choice([40, 65, 130, 300])  # enough for threads
        if turn == 4 and rng.random() < 0.5:
            lengths[rng.choice("abc")] = 0
        while np.prod([lengths.get(n, n) for n in shape]) > 40_000 and max(lengths.values()) > 1:
            lengths[max(lengths, key=lengths.get)] //= 2
        shapes = {v.name: [lengths.get(n, n) for n in v.shape] for v in inputs}
        runs.append({n: np.float32(builder.numbers.integers(-9, 10, s)) for n, s in shapes.items()})
    return model.SerializeToString(), runs


def _peer_answers(content, runs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(content, options)
    for feeds in runs:
        try:
            yield session.run(None, feeds)
        except Exception:  # its errors have no common base; it refuses many empty tensors
            yield None


def _answer(model, feeds):
    try:
        return model.run(None, {name: guards.guarded(array) for name, array in feeds.items()})
    except lw.LimitError:
        raise
    except lw.LanewiseError as error:
        return error


def _expect_equal(ours, theirs, what):
    assert not isinstance(ours, Exception), f"{what}: {ours}"
    for a, b in zip(ours, theirs, strict=True):
        assert a.shape == b.shape, f"{what}: the shape is {a.shape}, not {b.shape}"
        assert np.array_equal(a, b), f"{what}: {np.sum(a != b)} of {a.shape} values differ"


def run(number):
    content, runs = generate(number)
    guards.state.rooms = number % 3 > 0
    optimised, plain = (
        LoadedModel(files.load(content), settings)
        for settings in (Settings(3), Settings(1, optimise=False))
    )
    for turn, (feeds, theirs) in enumerate(zip(runs, _peer_answers(content, runs), strict=True)):
        ours = _answer(optimised, feeds)
        is_excused = isinstance(ours, Exception) and _ONLY_WE_REFUSE.search(str(ours))
        if theirs is not None and not is_excused:
            _expect_equal(ours, theirs, f"run {turn} against onnxruntime")
        if turn in (0, 4) and not isinstance(unfused := _answer(plain, feeds), Exception):
            _expect_equal(ours, unfused, f"run {turn} against the unoptimised plan")
