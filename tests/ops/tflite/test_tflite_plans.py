"""A builtin's answer does not depend on whether its sizes are declared or symbolic."""

import numpy as np
import pytest
from support.plans import assert_plans_agree
from support.tflite_helpers import T, const, content, graph, op, ours

IMAGE = (2, 5, 4, 8)


def pool(name, dtype, padding, size=IMAGE, pooled=IMAGE):
    x = T(dtype, size, 0.1 if dtype == "int8" else None)
    window = {"filter_height": 3, "filter_width": 2, "stride_h": 2, "stride_w": 2}
    return op(name, [x], x.like(pooled), "Pool2D", padding=padding, **window)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("name", ["MAX_POOL_2D", "AVERAGE_POOL_2D"])
def test_an_axis_shorter_than_a_valid_window_has_none(name, dtype, rng):
    node = pool(name, dtype, "VALID", (2, 2, 4, 8), (2, 0, 2, 8))
    assert ours(content(graph(node)))([node.inputs[0].random(rng)])[0].shape == (2, 0, 2, 8)


def nodes():
    x, real, ids = T("int8", IMAGE, 0.1, 3), T("float32", (5, 4)), const([0, 2, 2, -1, 1])
    border, w = (
        const([[0, 0], [2, 1], [1, 1], [0, 0]]),
        const(np.arange(144).reshape(2, 3, 3, 8) - 70, "int8", 0.001),
    )
    boxes = [real, T("float32", (5,)), const(3), const(0.3, "float32"), const(0, "float32")]
    picks = [T("int32", (3,)), T("float32", (3,)), T("int32", ())]
    return [
        pool("MAX_POOL_2D", "float32", "VALID"),
        pool("AVERAGE_POOL_2D", "int8", "SAME"),
        op("CONV_2D", [x, w], x.like(), "Conv2D", padding="SAME", stride_h=1, stride_w=2),
        op("MIRROR_PAD", [x, border], x.like(), "MirrorPad"),
        op("RESIZE_BILINEAR", [x, const([7, 3])], x.like(), "ResizeBilinear"),
        op("MEAN", [x, const([1, 2])], x.like(), "Reducer"),
        op("UNSORTED_SEGMENT_MAX", [real, ids, const(3)], real.like()),
        op("MATRIX_DIAG", [real], real.like()),
        op("RFFT2D", [real, const([2, 4])], T("complex64", (2, 3))),
        op("NON_MAX_SUPPRESSION_V4", boxes, picks[::2]),
        op("NON_MAX_SUPPRESSION_V5", [*boxes, const(0.5, "float32")], picks),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("node", nodes(), ids=lambda node: node.name)
def test_every_way_of_planning(node, rng):
    source = graph(node)
    feeds = {f"t{n}": tensor.random(rng) for n, tensor in enumerate(source.inputs)}
    assert_plans_agree(content(source), feeds, lengths=(0, 1, 2))
