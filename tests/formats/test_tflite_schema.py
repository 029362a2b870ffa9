"""Whatever a TFLite or Circle file says is honoured, refused by name, or known not to matter."""

import dis
import inspect
import pkgutil
import re
import warnings

import flatbuffers
import numpy as np
import pytest
from support.tflite_extras import custom, encoded, nibbles, sparse, with_customs
from support.tflite_helpers import (
    Graph,
    T,
    assert_agree,
    circle,
    const,
    content,
    graph,
    op,
    ours,
    packed,
    record,
    schema,
    tables,
    variable,
)

import lanewise as lw
from lanewise.formats.tflite import schema as fields
from lanewise.ops import registry

TABLES = {
    name: kind
    for _, name, _ in pkgutil.iter_modules(circle.__path__)
    if (kind := getattr(getattr(circle, name), f"{name}T", None))
}
OPTIONS = {name for name in TABLES if name.endswith("Options")}
# The operators of each table whose name does not tell.
USERS = {
    "Pool2D": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    "Reducer": "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ANY REDUCE_ALL",
    "Conv3D": "CONV_3D CONV_3D_TRANSPOSE",
    "L2Norm": "L2_NORMALIZATION",
    "SequenceRNN": "UNIDIRECTIONAL_SEQUENCE_RNN",
    "LSTM": "LSTM BASIC_LSTM",
    "Random": "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL",
}
# The options that the reader acts on. Each has a test of its effect.
READ = {
    *("init_subgraph_index", "then_subgraph_index", "else_subgraph_index", "container"),
    *("cond_subgraph_index", "body_subgraph_index", "decomposition_subgraph_index", "shared_name"),
    *("output_type", "out_type", "idx_out_type", "kernel_type", "weights_format", "table_id"),
}


def names_read(function):
    codes = [function.__code__]
    for code in codes:
        codes += [item for item in code.co_consts if inspect.iscode(item)]
        for step in dis.get_instructions(code):
            if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF":
                yield from step.argval if isinstance(step.argval, tuple) else [step.argval]


def test_every_option_of_a_supported_operator_is_used():
    builtins = {name.replace("_", ""): name for name in vars(schema("BuiltinOperator"))}
    flow = {"IF", "WHILE", "CALL_ONCE", "VAR_HANDLE", "HASHTABLE"}
    checked = 0
    for table in OPTIONS:
        stem = table.removesuffix("Options")
        options = [name for name in vars(TABLES[table]()) if name not in fields.IGNORED]
        attributes = set(map(fields.attribute_name, options)) - READ
        for name in (USERS.get(stem) or builtins[stem.upper()]).split() if attributes else ():
            assert name not in flow, attributes
            if found := registry.operators().get(f"tflite.{name}"):
                assert attributes <= set(names_read(inspect.unwrap(found.lower))), name
                checked += 1
    assert checked > 40


def dense(w, x=None, y=None, **options):
    x, y = x or T("float32", (3, w.shape[1])), y or T("float32", (3, w.shape[0]))
    return op("FULLY_CONNECTED", [x, w], y, "FullyConnected", **options)


def in_blocks(node, scales, zeros=None, size=16, code=2):
    """The tables of an operator whose last input is quantized in blocks."""
    extra = [tensor for tensor in (scales, zeros) if tensor]
    model = tables(Graph([node], graph(node).inputs, [*node.outputs, *extra]))
    main = model.subgraphs[0]
    main.outputs, (first, second, *_) = main.outputs[:1], [*main.outputs[1:], -1]
    details = record("BlockwiseQuantization", scales=first, zero_points=second, block_size=size)
    parameters = record("QuantizationParameters", details_type=code, details=details)
    main.tensors[main.operators[0].inputs[-1]].quantization = parameters
    return model


def test_every_other_field_is_read(monkeypatch, rng):
    read = set()

    def spy(table, name):
        read.add((type(table).__name__[:-1], name))
        return object.__getattribute__(table, name)

    w = encoded("int4", (2, 16), bytes(16))
    blocks = in_blocks(dense(w), const([1, 2], "float16"), code=3)
    blocks.metadata = [record("Metadata", name="notes")]
    thin = sparse(np.eye(4, dtype=np.float32), [0, 1], [], [], [1])
    others = with_customs(dense(thin), custom("Mine", [const([1], "int8", 0.5)], T("int8", (1,))))
    contents = [packed(model, b"CIR0") for model in (blocks, others)]
    for name in TABLES.keys() - OPTIONS:
        monkeypatch.setattr(TABLES[name], "__getattribute__", spy, raising=False)
        unpack = TABLES[name]._UnPack

        def quietly(table, source, unpack=unpack):
            before = set(read)
            unpack(table, source)
            read.intersection_update(before)

        monkeypatch.setattr(TABLES[name], "_UnPack", quietly)
    for data in contents:
        lw.Interpreter(model_content=data)
    monkeypatch.undo()
    refused_whole = {"CustomQuantization", "MXQuantization", "VariantSubType"}
    like_int32 = {"Uint16Vector"}
    elsewhere = {
        *(("SubGraph", "name"), ("Metadata", "buffer")),  # labels, and notes for tools
        *(("DimensionMetadata", f"array{part}Type") for part in ("Segments", "Indices")),
        ("QuantizationParameters", "details"),  # by the bindings, and by its format's numbering
    }
    tables_ = TABLES.keys() - OPTIONS - refused_whole - like_int32
    known = {(name, field) for name in tables_ for field in vars(TABLES[name]())}
    assert {pair for pair in known - read - elsewhere if pair[1] not in fields.IGNORED} == set()


def test_litert_s_newer_fields_all_have_names():
    theirs = pytest.importorskip("ai_edge_litert.schema_py_generated")
    newer = {}
    for name in TABLES.keys() - {"Model"}:  # its external buffers matter only through a tensor's
        own = list(vars(TABLES[name]())) if name != "Tensor" else [None] * 10
        for slot, field in enumerate(vars(getattr(theirs, f"{name}T", TABLES[name])())):
            if slot >= len(own):
                newer[name, slot] = fields.attribute_name(field)
    assert newer == fields.NEWER


def with_slot(monkeypatch, table, slot, value):
    """Writers of this table also write a number that the bindings do not know."""
    module = getattr(circle, table)
    end = getattr(module, f"{table}End")
    monkeypatch.setattr(module, f"{table}Start", lambda builder: builder.StartObject(20))

    def ending(builder):
        builder.PrependSlot(flatbuffers.number_types.Uint32Flags, slot, value, 0)
        return end(builder)

    monkeypatch.setattr(module, f"{table}End", ending)


@pytest.mark.parametrize(
    ("table", "slot", "value", "identifier", "name"),
    [
        ("Tensor", 10, 256, b"TFL3", "external_buffer"),
        ("Tensor", 10, 1, b"CIR0", "compression_type HUFFMAN"),
        ("Tensor", 12, 1, b"TFL3", "field 12 of Tensor"),
        ("QuantizationParameters", 7, 1, b"TFL3", "field 7 of QuantizationParameters"),
        ("Operator", 14, 1, b"CIR0", "field 14 of Operator"),
        ("FullyConnectedOptions", 5, 4, b"TFL3", "quant_spec"),
        ("SubGraph", 5, 1, b"CIR0", "CHANNELS_FIRST"),
    ],
)
def test_a_field_that_is_not_honoured_is_named(table, slot, value, identifier, name, monkeypatch):
    with_slot(monkeypatch, table, slot, value)
    data = packed(tables(graph(dense(const(np.ones((2, 4)), "int8", 0.5)))), identifier)
    monkeypatch.undo()
    with pytest.raises(lw.UnsupportedError, match=name):
        lw.Interpreter(model_content=data)


def test_all_that_is_refused_is_listed_at_once():
    x, a, b, c, d = (T("float32", (3, 4)) for _ in range(5))
    words, narrow = T("string", (3, 4)), T("int4", (3, 4), 0.5)
    steps = [
        custom("Mine", [x, T("uint8", (9,))], [a, T("resource", ())]),  # with a scratch tensor
        dense(const(np.ones((4, 4)), "float32"), a, b, weights_format=1),
        op("ADD", [b, b], c, "Add", activation="SIGN_BIT"),
        op("QUANTIZE", [c], narrow),
        op("CAST", [narrow], words),
        op("SKIP_GRAM", [words], T("variant", ())),
        dense(const(np.ones((4, 4)), "uint8", 0.5, 128), c, d),
    ]
    with pytest.raises(lw.UnsupportedError) as refusal:
        lw.InferenceSession(packed(with_customs(Graph(steps, [x], [d]))))
    listed = "Mine SHUFFLED4x16INT8 SIGN_BIT INT4 CAST.with.the.type.STRING SKIP_GRAM VARIANT UINT8"
    assert [word for word in listed.split() if not re.search(word, str(refusal.value))] == []


def hybrid_layers(w):
    """Layers with float results, from a function that gives weights of a shape."""
    image, row, same = (
        T("float32", (1, 4, 4, 4)),
        T("float32", (2, 4)),
        {"stride_h": 1, "stride_w": 1},
    )
    bias, state = const(np.arange(4), "float32"), variable(T("float32", (2, 4)))
    lstm = [row, *(w(4, 4) for _ in range(8)), *[None] * 3, *[bias] * 4, None, None]
    return [
        dense(w(2, 4)),
        op("CONV_2D", [image, w(4, 3, 3, 4), bias], image.like(), "Conv2D", **same),
        op(
            "DEPTHWISE_CONV_2D",
            [image, w(1, 3, 3, 4), bias],
            image.like(),
            "DepthwiseConv2D",
            **same,
        ),
        op("EMBEDDING_LOOKUP", [const([2, 0]), w(3, 4)], row),
        op("RNN", [row, w(4, 4), w(4, 4), bias, state], row.like(), "RNN", activation="TANH"),
        op("SVDF", [row, w(4, 4), w(4, 1), bias, state], row.like(), "SVDF", rank=1),
        op("LSTM", [*lstm, state, variable(row.like())], row.like(), "LSTM", activation="TANH"),
    ]


@pytest.mark.parametrize("number", range(7))
def test_old_hybrid_weights_are_signed(number):
    def results(stored):
        rng = np.random.default_rng(number)
        node = hybrid_layers(lambda *shape: stored(rng.integers(-127, 128, shape, np.int8)))[number]
        return ours(content(graph(node)))([t.random(rng) for t in graph(node).inputs])

    old = results(lambda codes: const(codes.view(np.uint8), "uint8", 2.0**-8))
    real = results(lambda codes: const(codes / 256, "float32"))
    np.testing.assert_allclose(old, real, atol=1e-3)


@pytest.mark.parametrize("axis", [0, 1])
def test_hybrid_weights_have_their_scales_along_the_stated_axis(axis, rng):
    codes, scales = rng.integers(-127, 128, (4, 4)), np.float32([1, 2, 4, 8]) / 512
    w, real = const(codes, "int8", scales, axis=axis), codes * np.expand_dims(scales, 1 - axis)
    x = rng.random((3, 4), np.float32)
    np.testing.assert_allclose(ours(content(graph(dense(w))))([x])[0], x @ real.T, atol=1e-3)
    lookup = op("EMBEDDING_LOOKUP", [T("int32", (2,)), w], T("float32", (2, 4)))
    np.testing.assert_array_equal(ours(content(graph(lookup)))([np.int32([3, 1])])[0], real[[3, 1]])


def test_integer_weights_with_scales_along_their_depth_are_refused():
    w, x = const(np.ones((4, 4)), "int8", [1, 2, 3, 4], axis=1), T("int8", (3, 4), 0.5)
    with pytest.raises(lw.UnsupportedError, match="quantized_dimension 1"):
        ours(content(graph(dense(w, x, x.like()))))([np.zeros((3, 4), np.int8)])


@pytest.mark.parametrize(
    "name", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"]
)
def test_circle_s_zero_point_for_each_channel(name, rng):
    """The same weights, centred, as int8 must give the same bits."""
    x, y = T("uint8", (1, 5, 5, 3), 0.05, 120), T("uint8", (1, 5, 5, 3), 0.1, 128)
    axis, zeros, scales = (
        3 * name.startswith("DEPTH"),
        np.array([60, 128, 190]),
        [0.002, 0.004, 0.003],
    )
    shape = (3, 3) if name == "FULLY_CONNECTED" else (1 if axis else 3, 3, 3, 3)
    centred, value = rng.integers(-60, 60, shape), x.random(rng)

    def result(w):
        inputs = [x, w, const([5, -9, 70], "int32", np.multiply(scales, 0.05))]
        inputs = [const(y.shape), w, x, inputs[2]] if name == "TRANSPOSE_CONV" else inputs
        options = {"keep_num_dims": True} if len(shape) == 2 else {"stride_h": 1, "stride_w": 1}
        node = op(name, inputs, y, name.title().replace("_", ""), **options)
        return ours(packed(tables(graph(node)), b"CIR0"))([value])

    codes = np.moveaxis(np.moveaxis(centred, axis, -1) + zeros, -1, axis)
    got = result(const(codes, "uint8", scales, zeros, axis=axis))
    assert_agree(got, result(const(centred, "int8", scales, axis=axis)))
    assert len(np.unique(got)) > 10


@pytest.mark.parametrize(
    ("order", "block_axes", "block", "compressed"),
    [
        ([0, 1], [], [], [1]),
        ([1, 0], [], [], [0, 1]),
        ([0, 1, 2], [1], [4], [1]),
        ([1, 0, 3, 2], [0, 1], [3, 2], [1]),
    ],
)
def test_sparse_weights(order, block_axes, block, compressed, rng):
    array = (rng.integers(1, 9, (6, 8)) * (rng.random((6, 8)) < 0.15)).astype(np.float32)
    w, whole = sparse(array, order, block_axes, block, compressed), T("float32", (6, 8))
    x = rng.integers(-9, 9, (3, 8)).astype(np.float32)
    for source in (graph(dense(w)), graph(op("DENSIFY", [w], whole), dense(whole))):
        np.testing.assert_array_equal(ours(content(source))([x])[0], x @ array.T)


@pytest.mark.parametrize(
    ("part", "position", "value"), [("Indices", 0, 4), ("Segments", 1, 3), ("Segments", 4, 9)]
)
def test_sparse_indices_are_checked(part, position, value):
    w = sparse(np.eye(4, dtype=np.float32), [0, 1], [], [], [1])
    getattr(w.fields["sparsity"].dimMetadata[1], f"array{part}").values[position] = value
    with pytest.raises(lw.InvalidModelError, match="sparse layout"):
        lw.Interpreter(model_content=content(graph(dense(w))))


@pytest.mark.parametrize(
    ("bits", "size", "offsets"), [(4, 32, False), (4, 8, True), (2, 16, False), (8, 16, True)]
)
def test_weights_in_blocks(bits, size, offsets, rng):
    half, grid = 1 << bits - 1, (5, 64 // size)
    codes, scales = rng.integers(-half, half, (5, 64)), const(rng.random(grid) / half, "float16")
    zeros = const(rng.integers(-half, half, grid), "int8") if offsets else None
    real = (codes - (zeros.data.repeat(size, 1) if offsets else 0)) * scales.data.repeat(size, 1)
    w = encoded("int8", (5, 64), nibbles(codes, bits), type={2: 19, 4: 17, 8: 9}[bits])
    x, rows = rng.normal(size=(3, 64)).astype(np.float32), np.int32([4, 0])
    for node, inputs, expected in [
        (dense(w), [x], x @ real.T),
        (op("EMBEDDING_LOOKUP", [T("int32", (2,)), w], T("float32", (2, 64))), [rows], real[rows]),
    ]:
        got = ours(packed(in_blocks(node, scales, zeros, size)))(inputs)
        assert_agree(got, [expected.astype(np.float32)])


def test_types_that_the_file_leaves_to_the_operator():
    x, total, place = T("int8", (3,), 0.5), T("float32", (3,), 0.5), T("float32", ())
    steps = (
        op("ADD", [x, x], total, "Add"),
        op("ARG_MAX", [total, const(0)], place, "ArgMax", output_type=4),
    )
    (got,) = ours(content(graph(*steps)))([np.int8([1, 30, -2])])
    assert (got.dtype, got) == (np.int64, 1)


@pytest.mark.parametrize("stored_batch", [1, 2])
def test_a_shape_that_would_mislead_tflite_micro_is_pointed_out(stored_batch):
    x = T("int8", (1, 4, 3), 0.5, fields={"shape_signature": [-1, 4, 3]})
    y = T("int8", (stored_batch, 2, 3), 0.5, fields={"shape_signature": [-1, 2, 3]})
    model = content(graph(op("SPACE_TO_BATCH_ND", [x, const([2]), const([[0, 0]])], y)))
    for opener in (lw.InferenceSession, lambda data: lw.Interpreter(model_content=data)):
        with warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always")
            opener(model)
        told = ["fixed batch" in str(notice.message) for notice in notices]
        assert told == [True] * (stored_batch == 1)
