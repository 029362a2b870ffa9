"""Operators and types that only LiteRT has, against it or against NumPy."""

import numpy as np
import pytest
from support.tflite_extras import composite, custom, file_of, litert_default, texts
from support.tflite_helpers import (
    Graph,
    T,
    assert_agree,
    compare,
    const,
    content,
    graph,
    op,
    ours,
    tables,
)

import lanewise as lw


def floats(*shape):
    return T("float32", shape)


def weights(rng, *shape):
    return const(rng.normal(0, 0.3, shape), "float32")


def agree(rng, *graphs, **settings):
    compare(rng, *graphs, peer=litert_default, **settings)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_volumes(padding, rng):
    strides, dilations, kernel = np.array([1, 2, 3]), np.array([2, 1, 1]), np.array([2, 3, 4])
    sizes = np.array([5, 6, 8])
    reach = sizes if padding == "SAME" else sizes - (kernel - 1) * dilations
    x, y = floats(2, *sizes, 3), floats(2, *-(-reach // strides), 4)
    options = {f"stride_{a}": n for a, n in zip("dhw", strides, strict=True)}
    options |= {"dilation_d_factor": 2, "padding": padding, "activation": "RELU"}
    w = weights(rng, *kernel, 3, 4)
    agree(rng, op("CONV_3D", [x, w, weights(rng, 4)], y, "Conv3D", **options))
    inputs = [const(x.shape), w, y, weights(rng, 3)]
    agree(rng, op("CONV_3D_TRANSPOSE", inputs, x, "Conv3D", **options))


@pytest.mark.parametrize(
    ("padding", "kernel", "size"), [(1, 2, (8, 10)), (1, 3, (8, 10)), (2, 3, (9, 11))]
)
def test_mediapipe_s_transposed_convolution(padding, kernel, size, rng):
    x, raw = floats(1, 4, 5, 6), np.int32([padding, 2, 2]).tobytes()
    inputs = [x, weights(rng, 3, kernel, kernel, 6), weights(rng, 3)]
    model = file_of(custom("Convolution2DTransposeBias", inputs, floats(1, *size, 3), raw))
    values = [x.random(rng)]
    assert_agree(ours(model)(values), litert_default(model)(values))


@pytest.mark.parametrize("lengths", [(1, 16), (4, 8), (8, 32)])
def test_a_spectrum_and_its_parts(lengths, rng):
    x, z = floats(2, 5, 13), T("complex64", (2, lengths[0], lengths[1] // 2 + 1))
    turned, parts = z.like(z.shape[::-1]), [floats(*z.shape[::-1]) for _ in range(3)]
    steps = [op("RFFT2D", [x, const(lengths)], z), op("TRANSPOSE", [z, const([2, 1, 0])], turned)]
    steps += map(op, ("REAL", "IMAG", "COMPLEX_ABS"), [[turned]] * 3, parts)
    value = x.random(rng)
    whole, *got = ours(content(Graph(steps, [x], [z, *parts])))([value])
    expected = np.fft.rfft2(value.astype(float), lengths)
    assert whole.dtype == np.complex64
    np.testing.assert_allclose(whole, expected, atol=1e-4)
    np.testing.assert_allclose(got, [f(expected.T) for f in (np.real, np.imag, abs)], atol=1e-4)


def test_complex_inputs_and_arithmetic():
    a, b, product, widened, y = (T("complex64", (3,)) for _ in range(5))
    real, size = floats(3), floats(3)
    steps = [op("MUL", [a, b], product, "Mul"), op("CAST", [real], widened)]
    steps += [op("SUB", [product, widened], y, "Sub"), op("COMPLEX_ABS", [a], size)]
    model = content(Graph(steps, [a, b, real], [y, size]))
    first, second = np.complex64([[1 + 2j, 3e30 - 4e30j, 3e-30 + 4e-30j], [2 - 1j, 1j, 2]])
    expected = first * second - 1, abs(first)
    got = ours(model)([first, second, np.ones(3, np.float32)])
    np.testing.assert_allclose(got, expected, rtol=1e-6)
    session = lw.InferenceSession(model)
    assert [(port.name, port.shape) for port in session.get_outputs()] == [
        ("t5", [3, 2]),
        ("t6", [3]),
    ]
    pairs = {"t0": first[:, None].view(np.float32), "t1": second[:, None].view(np.float32)}
    (y, _) = session.run(None, pairs | {"t2": np.ones(3, np.float32)})
    np.testing.assert_array_equal(y.view(np.complex64)[:, 0], got[0])


def test_atan2():
    values = np.float32([0, -0.0, 1, -2, 1e-30, 3e30, np.inf, -np.inf, np.nan])
    y, x = np.meshgrid(values, values)
    (got,) = ours(content(graph(op("ATAN2", [floats(9, 9), floats(9, 9)], floats(9, 9)))))([y, x])
    np.testing.assert_allclose(got, np.arctan2(y, x), rtol=1e-6, atol=1e-37)


def boxes_and_scores(rng, count):
    corners = rng.uniform(0, 3, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(-1.5, 2, (count, 2))])
    return [boxes.astype(np.float32), rng.random(count, np.float32)]


@pytest.mark.parametrize("most", [6, 90])
@pytest.mark.parametrize("sigma", [None, 0.0, 0.4])
def test_non_max_suppression(sigma, most, rng):
    inputs = [floats(70, 4), floats(70), const(most), const(0.4, "float32"), const(0.2, "float32")]
    outputs = [T("int32", (most,)), floats(most), T("int32", ())]
    if sigma is None:
        node = op("NON_MAX_SUPPRESSION_V4", inputs, outputs[::2])
    else:
        node = op("NON_MAX_SUPPRESSION_V5", [*inputs, const(sigma, "float32")], outputs)
    agree(rng, node, inputs=lambda: boxes_and_scores(rng, 70), runs=10)


def test_an_overlap_equal_to_the_threshold_suppresses():
    inputs = [floats(2, 4), floats(2), const(2), const(0.5, "float32"), const(0, "float32")]
    node = op("NON_MAX_SUPPRESSION_V4", inputs, [T("int32", (2,)), T("int32", ())])
    boxes = np.float32([[0, 0, 1, 2], [0, 0, 1, 1]])
    picks, count = ours(content(graph(node)))([boxes, np.float32([1, 2])])
    assert (picks.tolist(), count) == ([1, 0], 1)


@pytest.mark.parametrize(
    ("dtype", "regular", "each", "least"),
    [
        ("float32", False, 1, 0.5),
        ("float32", False, 2, 0.99),
        ("float32", True, 1, 0.97),
        ("uint8", True, 1, 0.5),
    ],
)
def test_detection_post_processing(dtype, regular, each, least, rng):
    def tensor(*shape):
        return T(dtype, shape, 1 / 256) if dtype == "uint8" else floats(*shape)

    inputs = [tensor(1, 60, 6), tensor(1, 60, 4), tensor(60, 4)]
    options = {"max_detections": 9, "max_classes_per_detection": each, "num_classes": 3}
    options |= {"nms_score_threshold": least, "nms_iou_threshold": 0.3, "detections_per_class": 4}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    outputs = [floats() for _ in range(4)]  # converters leave their shapes out
    name = "TFLite_Detection_PostProcess"
    model = file_of(custom(name, inputs, outputs, use_regular_nms=regular, **options))
    mine, theirs = ours(model), litert_default(model)
    details = lw.Interpreter(model_content=model).get_output_details()
    assert details[0]["shape"].tolist() == [1, 9 * each, 4]
    for _ in range(8):
        values = [t.random(rng) if t.scale else rng.random(t.shape, np.float32) for t in inputs]
        *got, count = mine(values)
        *expected, wanted = theirs(values)
        filled = int(wanted[0]) * each  # LiteRT leaves the rest as it was
        assert_agree(
            [count, *(a[:, :filled] for a in got)], [wanted, *(a[:, :filled] for a in expected)]
        )
        assert not any(array[:, filled:].any() for array in got)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("kind", ["SUM", "PROD", "MAX", "MIN"])
def test_unsorted_segments(kind, dtype, rng):
    x, ids = T(dtype, (2, 3, 5)), T("int32", (2, 3))
    node = op(f"UNSORTED_SEGMENT_{kind}", [x, ids, const(4)], T(dtype, (4, 5)))

    def inputs():
        return [
            rng.integers(-9, 9, x.shape).astype(dtype),
            rng.integers(-2, 4, ids.shape, np.int32),
        ]

    agree(rng, node, inputs=inputs)
    with pytest.raises(lw.InvalidInputError, match="segment id is out of range"):
        ours(content(graph(node)))([x.random(rng), np.full(ids.shape, 4, np.int32)])


def test_sorted_segments(rng):
    x, ids = floats(5, 3), iter(np.int32([[0, 0, 1, 2, 2], [0, 1, 2, 3, 4], [0, 0, 0, 0, 0]]))
    node = op("SEGMENT_SUM", [x, T("int32", (5,))], floats(3, 3))
    agree(rng, node, inputs=lambda: [x.random(rng), next(ids)])


def ints(*shape):
    return T("int32", shape)


@pytest.mark.parametrize(
    "node",
    [
        op("BITCAST", [floats(3, 2)], T("uint8", (3, 2, 4))),
        op("BITCAST", [T("int16", (3, 4))], T("int64", (3,))),
        op("RIGHT_SHIFT", [ints(5, 7), const([0, 1, 5, 31, 40, -2, 3])], ints(5, 7)),
        op("MATRIX_DIAG", [floats(2, 3)], floats(2, 3, 3)),
        op("MATRIX_SET_DIAG", [floats(2, 4, 3), floats(2, 3)], floats(2, 4, 3)),
        op("MATRIX_SET_DIAG", [ints(2, 5), ints(2)], ints(2, 5)),
        op(
            "SPARSE_TO_DENSE",
            [const([[0, 1], [2, 0]]), const([3, 2]), floats(2), floats()],
            floats(3, 2),
        ),
        op("SPARSE_TO_DENSE", [const([1, 3]), const([5]), ints(), ints()], ints(5)),
        op(
            "REVERSE_SEQUENCE",
            [floats(4, 2, 3), const([2, 4, 0])],
            floats(4, 2, 3),
            "ReverseSequence",
            batch_dim=2,
        ),
        op("UNIQUE", [T("int8", (90,))], [T("int8", (1,)), ints(90)], "Unique"),
        op("BUCKETIZE", [floats(50)], ints(50), "Bucketize", boundaries=[-2, -1, 0, 0, 3]),
        op("FAKE_QUANT", [floats(50)], floats(50), "FakeQuant", min=-1.3, max=3, num_bits=5),
    ],
    ids=lambda node: node.name,
)
def test_small_builtins(node, rng):
    agree(rng, node)


def test_a_composite_runs_its_decomposition(rng):
    x, y, inner = floats(3), floats(3), floats(3)
    model = tables(graph(op("STABLEHLO_COMPOSITE", [x], y)), graph(op("NEG", [inner], floats(3))))
    model.subgraphs[0].tensors[1].name = "negated"
    session = lw.InferenceSession(composite(model, model.subgraphs[0].operators[0], 1))
    assert session.run(["negated"], {"t0": np.float32([1, 2, 3])})[0].tolist() == [-1, -2, -3]


def test_strings_are_moved_and_compared():
    x, joined, y, same = T("string", (2,)), T("string", (5,)), T("string", (3,)), T("bool", (5,))
    steps = [op("CONCATENATION", [texts(b"", b"\xff\x00z", b"ab"), x], joined, "Concatenation")]
    steps += [
        op("GATHER", [joined, const([4, 1, 0])], y),
        op("EQUAL", [joined, texts(b"ab")], same),
    ]
    model = content(Graph(steps, [x], [y, same]))
    for words in (np.array([b"ab", "é".encode()]), np.array(["ab", "é"])):
        picked, found = ours(model)([words])
        assert picked.tolist() == ["é".encode(), b"\xff\x00z", b""]
        assert found.tolist() == [False, False, True, True, False]
    assert lw.InferenceSession(model).run(None, {"t0": np.array(["a", "b"])})[0][0] == "b"


@pytest.mark.parametrize("from_words", [False, True])
def test_hash_tables(from_words):
    words, numbers = (
        texts(b"one", b"two", b"five", b"one", b"ten"),
        const([1, 2, 5, 1, 10], "int64"),
    )
    keys, values = (words, numbers) if from_words else (numbers, words)
    default = const([-1], "int64") if from_words else texts(b"?")

    def table():
        handle, codes = T("resource", (1,)), (5, 4) if from_words else (4, 5)
        kinds = dict(zip(("key_dtype", "value_dtype"), codes, strict=True))
        return handle, op("HASHTABLE", [], handle, "Hashtable", table_id=3, **kinds)

    (handle, opening), (other, creation) = table(), table()
    x, y, size = T(keys.dtype, (4,)), T(values.dtype, (4,)), T("int64", (1,))
    steps = [op("CALL_ONCE", [], [], "CallOnce", init_subgraph_index=1), opening]
    steps += [op("HASHTABLE_FIND", [handle, x, default], y), op("HASHTABLE_SIZE", [handle], size)]
    filling = Graph([creation, op("HASHTABLE_IMPORT", [other, keys, values], [])], [], [])
    run = ours(content(Graph(steps, [x], [y, size]), filling))
    found, count = run([np.array([b"ten", b"six", b"one", b""] if from_words else [10, 6, 1, 0])])
    assert found.tolist() == ([10, -1, 1, -1] if from_words else [b"ten", b"?", b"one", b"?"])
    assert count.tolist() == [4]
