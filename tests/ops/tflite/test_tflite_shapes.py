"""Builtins that move elements, against NumPy or LiteRT."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.tflite_helpers import T, assert_agree, compare, const, content, graph, litert, op, ours

import lanewise as lw
from lanewise.ops import registry

X = T("int8", (4, 6, 2, 8), 0.1, -7)
PADS = [(0, 0), (2, 1), (0, 1), (3, 0)]
PICKS = np.array([[1, 0, 1], [0, 0, 1], [1, 1, 0], [0, 1, 0]])


def strided(begin, end, strides, **masks):
    return [X, const(begin), const(end), const(strides)], "StridedSlice", masks


def updated(x):
    x = x.copy()
    x[2:4, 0:3, :, 3:5] = 9
    return x


# The name, the inputs, the options' table, the options, and what it does.
CASES = [
    ("RESHAPE", [X, const([-1, 16])], "", {}, lambda x: x.reshape(-1, 16)),
    ("RESHAPE", [X], "Reshape", {"new_shape": [24, -1]}, lambda x: x.reshape(24, -1)),
    ("EXPAND_DIMS", [X, const(-2)], "", {}, lambda x: x[..., None, :]),
    ("SQUEEZE", [X.like((1, 5, 1))], "Squeeze", {"squeeze_dims": [-1]}, lambda x: x[..., 0]),
    ("SQUEEZE", [X.like((1, 5, 1))], "Squeeze", {}, np.squeeze),
    ("TRANSPOSE", [X, const([3, 0, 2, 1])], "", {}, lambda x: x.transpose(3, 0, 2, 1)),
    ("SHAPE", [X], "", {}, lambda x: np.int32(x.shape)),
    ("RANK", [X], "", {}, lambda x: np.int32(4)),
    ("BROADCAST_ARGS", [const([3, 1]), const([2, 1, 5])], "", {}, lambda: np.int32([2, 3, 5])),
    (
        "BROADCAST_TO",
        [X.like((3, 1)), const([2, 3, 4])],
        "",
        {},
        lambda x: np.broadcast_to(x, (2, 3, 4)),
    ),
    ("FILL", [const([2, 3]), X.like(())], "", {}, lambda x: np.full((2, 3), x)),
    ("ZEROS_LIKE", [X], "", {}, np.zeros_like),
    ("TILE", [X, const([1, 2, 3, 1])], "", {}, lambda x: np.tile(x, (1, 2, 3, 1))),
    ("RANGE", [const(9), const(-2), const(-3)], "", {}, lambda: np.int32([9, 6, 3, 0])),
    (
        "CONCATENATION",
        [X, X.like()],
        "Concatenation",
        {"axis": -2},
        lambda *x: np.concatenate(x, 2),
    ),
    ("PACK", [X, X.like()], "Pack", {"axis": -1}, lambda *x: np.stack(x, -1)),
    ("UNPACK", [X], "Unpack", {"axis": 2}, lambda x: [x[:, :, 0], x[:, :, 1]]),
    ("SPLIT", [const(1), X], "", {}, lambda x: np.split(x, 3, 1)),
    ("SPLIT_V", [X, const([1, -1, 2]), const(-1)], "", {}, lambda x: np.split(x, [1, 6], 3)),
    ("SLICE", [X, const([1, 0, 1, 2]), const([2, -1, 1, -1])], "", {}, lambda x: x[1:3, :, 1:, 2:]),
    ("STRIDED_SLICE", *strided([1, -1], [99, 0], [2, -2]), lambda x: x[1::2, -1:0:-2]),
    (
        "STRIDED_SLICE",
        *strided([2, 2], [2, 2], [1, -1], begin_mask=1, end_mask=2),
        lambda x: x[:2, 2::-1],
    ),
    ("STRIDED_SLICE", *strided([-1, 1], [0, 3], [1, 1], shrink_axis_mask=1), lambda x: x[-1, 1:3]),
    (
        "STRIDED_SLICE",
        *strided([0, 0, 3], [0, 0, 5], [1, 1, 1], ellipsis_mask=1, new_axis_mask=2),
        lambda x: x[..., None, 3:5],
    ),
    ("STRIDED_SLICE", *strided([1], [2], [1], offset=True), lambda x: x[1:3]),
    ("REVERSE_V2", [X, const([1, -1])], "", {}, lambda x: x[:, ::-1, :, ::-1]),
    ("PAD", [X, const(PADS)], "", {}, lambda x: np.pad(x, PADS, constant_values=-7)),
    (
        "PADV2",
        [X, const(PADS), const(5, "int8", 0.1, -7)],
        "",
        {},
        lambda x: np.pad(x, PADS, constant_values=5),
    ),
    (
        "MIRROR_PAD",
        [X, const(PADS)],
        "MirrorPad",
        {"mode": 0},
        lambda x: np.pad(x, PADS, "reflect"),
    ),
    (
        "MIRROR_PAD",
        [X, const(PADS)],
        "MirrorPad",
        {"mode": 1},
        lambda x: np.pad(x, PADS, "symmetric"),
    ),
    ("GATHER", [X, const(PICKS)], "Gather", {"axis": -1}, lambda x: x[..., PICKS]),
    (
        "GATHER",
        [X, const(PICKS)],
        "Gather",
        {"axis": 2, "batch_dims": 1},
        lambda x: np.take_along_axis(x, PICKS[:, None, :, None], 2),
    ),
    ("GATHER_ND", [X, const(PICKS)], "", {}, lambda x: x[*PICKS.T]),
    ("EMBEDDING_LOOKUP", [const([3, 0]), X], "", {}, lambda x: x[[3, 0]]),
    (
        "EMBEDDING_LOOKUP",
        [const([3, 0]), X],
        "",
        {},
        lambda x: np.float32(0.1) * (x[[3, 0]] + np.float32(7)),
    ),
    (
        "SCATTER_ND",
        [const([[2], [0], [2]]), T("int32", (3,)), const([4])],
        "",
        {},
        lambda x: np.int32([x[1], 0, x[0] + x[2], 0]),
    ),
    (
        "DYNAMIC_UPDATE_SLICE",
        [X, const(np.full((2, 3, 2, 2), 9), "int8"), const([3, -1, 1, 3])],
        "",
        {},
        updated,
    ),
    (
        "ONE_HOT",
        [const([2, -1, 0]), const(3), const(5), const(1)],
        "OneHot",
        {"axis": -1},
        lambda: np.int32([[1, 1, 5], [1, 1, 1], [5, 1, 1]]),
    ),
    (
        "SELECT",
        [T("bool", (4,)), X, X.like()],
        "",
        {},
        lambda c, a, b: np.where(c[:, None, None, None], a, b),
    ),
    ("SELECT_V2", [T("bool", (8,)), X, X.like((1,))], "", {}, np.where),
    ("WHERE", [T("bool", (5, 6))], "", {}, np.argwhere),
    ("LOGICAL_NOT", [T("bool", (5, 6))], "", {}, np.logical_not),
]


@pytest.mark.parametrize(
    ("name", "inputs", "table", "options", "function"), CASES, ids=[c[0] for c in CASES]
)
def test_against_numpy(name, inputs, table, options, function, rng):
    values = [tensor.random(rng) for tensor in inputs if tensor.data is None]
    expected = function(*values)
    expected = list(map(np.asarray, expected if isinstance(expected, list) else [expected]))
    outputs = [
        X.like(e.shape) if e.dtype == np.int8 else T(e.dtype.name, e.shape) for e in expected
    ]
    assert_agree(
        ours(content(graph(op(name, inputs, outputs, table, **options))))(values), expected
    )


@pytest.mark.parametrize(
    ("name", "extra", "table", "shape"),
    [
        ("DEPTH_TO_SPACE", [], "DepthToSpace", (4, 12, 4, 2)),
        ("SPACE_TO_DEPTH", [], "SpaceToDepth", (4, 3, 1, 32)),
        ("SPACE_TO_BATCH_ND", [const([3, 2]), const([[2, 1], [0, 2]])], "", (24, 3, 2, 8)),
        ("BATCH_TO_SPACE_ND", [const([2, 2]), const([[1, 2], [0, 1]])], "", (1, 9, 3, 8)),
    ],
)
def test_blocks_against_litert(name, extra, table, shape, rng):
    options = {"block_size": 2} if table else {}
    compare(rng, op(name, [X, *extra], X.like(shape), table, **options), peer=litert)


def test_uint8_concatenation_changes_scales(rng):
    a, b, y = (
        T("uint8", (2, 9), 0.1, 128),
        T("uint8", (2, 5), 0.07, 9),
        T("uint8", (2, 14), 0.1, 128),
    )
    compare(rng, op("CONCATENATION", [a, b], y, "Concatenation", axis=1), peer=litert, steps=1)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (op("RESHAPE", [X, const([5, -1])], X.like()), "cannot take the shape"),
        (op("SLICE", [X, const([3, 0, 0, 0]), const([2, 1, 1, 1])], X.like()), "do not lie within"),
        (op("GATHER", [X, const([1, 4])], X.like(), "Gather"), "out of range"),
        (op("PAD", [X, const([[0, 1]])], X.like()), "must be 4 pairs"),
        (op("MIRROR_PAD", [X, const([[0, 4], *PADS[1:]])], X.like(), "MirrorPad"), "too short"),
        (op("TRANSPOSE", [X, const([0, 1, 1, 2])], X.like()), "twice"),
        (op("ADD", [X, T("int8", (8,))], X.like()), "needs one positive scale"),
        (op("ADD", [X, T("int8", (8,), 0.1, 300)], X.like()), "zero point in its range"),
        (op("ABS", [X.like((3,))], T("float32", (3,), 0.1)), "float32"),
        (op("DIV", [X, const([-7], "int8", 0.1, -7)], X.like(), "Div"), "divided by zero"),
    ],
    ids=lambda case: getattr(case, "name", ""),
)
def test_a_misfit_names_its_node(node, message, rng):
    source = graph(node)
    with pytest.raises(lw.LanewiseError, match=f"{node.name} node .*{message}"):
        ours(content(source))([tensor.random(rng) for tensor in source.inputs])


def test_the_manual_lists_every_builtin():
    manual = (Path(__file__).parents[3] / "docs" / "litert.md").read_text()
    names = {re.findall(r"\w+", name)[-1] for name in registry.operators() if "tflite." in name}
    assert names <= set(re.findall(r"\w+", manual))
