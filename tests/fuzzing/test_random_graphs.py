"""Random chains of views, copies and arithmetic on symbolic shapes, against onnxruntime.

Integers keep the comparison exact, whatever is fused with what.
"""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import lanewise as lw

onnxruntime = pytest.importorskip("onnxruntime")


class Builder:
    """Every step takes a tensor of rank 3 with no empty axis, and gives another."""

    def __init__(self, rng):
        self.rng, self.nodes, self.constants = rng, [], []

    def op(self, operator, *inputs, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{n}" for n in range(outputs)]
        self.nodes.append(helper.make_node(operator, map(self.name, inputs), names, **attributes))
        return names[0] if outputs == 1 else names

    def name(self, value):
        if isinstance(value, str):
            return value
        self.constants.append(numpy_helper.from_array(np.array(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def step(self, x):
        op, rng = self.op, self.rng
        axis, small = int(rng.integers(3)), np.int32(rng.integers(1, 5))
        length = op("Shape", x, start=axis, end=axis + 1)
        flipped = op("Slice", x, [-1], [-(2**62)], [axis], [-1])
        pads = rng.integers(0, 3, 6)

        def positions():
            return op("Range", 0, op("Squeeze", length), 1)

        def uneven_halves():
            head = op("Div", length, 2)
            parts = op("Concat", head, op("Sub", length, head), axis=0)
            return op("Concat", *op("Split", x, parts, axis=axis, outputs=2)[::-1], axis=axis)

        steps = [
            lambda: op("Add", x, small),
            lambda: op("Sub", op("Mul", x, small), flipped),
            lambda: op("Mod", x, small + np.int32(90)),
            lambda: op("Where", op("Less", x, flipped), x, op("Neg", flipped)),
            lambda: op("Add", x, op("Gather", x, [-1], axis=axis)),
            lambda: op("Add", x, op("Cast", length, to=TensorProto.INT32)),
            lambda: op("Sub", x, op("ReduceMax", x, [axis])),
            lambda: op("Transpose", x, perm=rng.permutation(3).tolist()),
            lambda: op("Reshape", x, [[0, -1, 1], [1, 0, -1], [-1, 1, 0]][axis]),
            lambda: op("Reshape", op("Transpose", x), op("Shape", x)),
            lambda: op("Slice", x, [0], [2**62], [axis], [2]),
            lambda: op("Slice", x, [-int(small)], length, [axis]),
            lambda: op("Concat", x, op("Abs", x), flipped, axis=axis),
            lambda: op("Tile", x, np.roll([2, 1, 1], axis)),
            lambda: op("Pad", x, pads, small),
            lambda: op("Pad", x, pads, mode="edge"),
            lambda: op("Gather", x, op("Div", positions(), 2), axis=axis),
            lambda: op("GatherElements", x, op("Mod", op("Cast", x, to=7), length), axis=axis),
            lambda: op("Expand", op("Gather", x, [0], axis=axis), op("Shape", x)),
            lambda: op("CumSum", x, axis, exclusive=int(small % 2), reverse=int(small > 2)),
            lambda: op("Cast", op("Trilu", op("Cast", x, to=7), int(small) - 2), to=6),
            lambda: op("Compress", x, op("Equal", op("Mod", positions(), 3), 0), axis=axis),
            uneven_halves,
        ]
        return steps[rng.integers(len(steps))]()


def random_model(rng):
    builder, values = Builder(rng), ["x"]
    for _ in range(7):
        values.append(builder.step(values[-1]))
    outputs = {values[-1], values[rng.integers(1, len(values))]}
    graph = helper.make_graph(
        builder.nodes,
        "random",
        [
            helper.make_tensor_value_info(
                "x", TensorProto.INT32, ["a", int(rng.integers(1, 4)), "c"]
            )
        ],
        [helper.make_tensor_value_info(name, TensorProto.INT32, None) for name in sorted(outputs)],
        builder.constants,
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 40))]
)
def test_random_graph(seed):
    rng = np.random.default_rng(seed)
    content = random_model(rng).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    ours, theirs = lw.InferenceSession(content), onnxruntime.InferenceSession(content, options)
    middle = ours.get_inputs()[0].shape[1]
    for outer, inner in ((4, 19), (7, 36), (2, 2), (1, 5)):
        feeds = {"x": rng.integers(-99, 99, (outer, middle, inner), np.int32)}
        for pair in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
            np.testing.assert_array_equal(*pair, strict=True)
