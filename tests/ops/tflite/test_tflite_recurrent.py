"""Every kind of LSTM and RNN, against LiteRT. Each runs several times, so that its state counts."""

import numpy as np
import pytest
from support.tflite_extras import litert_default
from support.tflite_helpers import (
    T,
    assert_agree,
    caller,
    compare,
    const,
    content,
    graph,
    op,
    ours,
    packed,
    tables,
    variable,
)

import lanewise as lw

BATCH, STEPS, FEATURES, UNITS = 2, 3, 5, 8


def weights(rng, *shape):
    return const(rng.normal(0, 0.5, shape), "float32")


def state(size):
    return variable(T("float32", (BATCH, size)))


def direction(rng, kinds):
    """The 17 parameters, the state, and the 4 tensors of layer normalisation."""
    size = 4 if "projection" in kinds else UNITS

    def gates(*shape, count=4, present=True):
        made = [weights(rng, *shape) if present else None for _ in range(count)]
        return [None, *made[1:]] if "coupled" in kinds else made

    recurrent = gates(UNITS) if "diagonal" in kinds else gates(UNITS, size)
    projection = [weights(rng, size, UNITS), weights(rng, size)] if size < UNITS else [None] * 2
    peepholes = gates(UNITS, count=3, present="peepholes" in kinds)
    parameters = [*gates(UNITS, FEATURES), *recurrent, *peepholes, *gates(UNITS), *projection]
    return parameters, [state(size), state(UNITS)], gates(UNITS, present="norms" in kinds)


def options(kinds):
    clips = {"cell_clip": 0.7, "proj_clip": 0.5} if "clipped" in kinds else {}
    return {"activation": "RELU" if "relu" in kinds else "TANH", **clips}


def sequence(size, time_major):
    return T("float32", (STEPS, BATCH, size) if time_major else (BATCH, STEPS, size))


KINDS = [
    *("plain", "coupled peepholes", "peepholes relu", "diagonal", "coupled clipped"),
    *("projection clipped", "norms peepholes projection", "coupled norms"),
]


@pytest.mark.parametrize("kinds", KINDS)
def test_sequence_lstm(kinds, rng):
    parameters, states, norms = direction(rng, kinds)
    time_major = bool(rng.integers(2))
    x, y = sequence(FEATURES, time_major), sequence(states[0].shape[1], time_major)
    settings = options(kinds) | {"diagonal_recurrent_tensors": "diagonal" in kinds}
    name, inputs = "UnidirectionalSequenceLSTM", [x, *parameters, *states, *norms]
    node = op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, y, name, time_major=time_major, **settings)
    compare(rng, node, peer=litert_default)


def one_step(rng, kinds):
    parameters, states, norms = direction(rng, kinds)
    x, y = T("float32", (BATCH, FEATURES)), states[0].like()
    return op("LSTM", [x, *parameters, *states, *norms], y, "LSTM", **options(kinds))


@pytest.mark.parametrize("kinds", ["plain", "coupled norms peepholes projection clipped"])
def test_one_step_lstm(kinds, rng):
    compare(rng, one_step(rng, kinds), peer=litert_default)


def quantized(tensor, dtype, scale=None):
    scale = scale or np.abs(tensor.data).max() / np.iinfo(dtype).max
    return const(np.round(tensor.data / scale), dtype, scale)


def test_an_integer_lstm_with_every_extra_stays_within_litert_s_rounding(rng):
    node = one_step(rng, "norms peepholes projection")
    given = node.inputs
    x, hidden = T("int8", (BATCH, FEATURES), 0.02, 3), T("int8", (BATCH, 4), 0.02, -4)
    norms = [quantized(tensor, "int16") for tensor in given[20:]]
    projection = quantized(given[16], "int8")
    node.inputs = [
        *(x, *(quantized(t, "int8") for t in given[1:9])),
        *(quantized(t, "int16") for t in given[9:12]),
        *(quantized(t, "int32", n.scale / 1024) for t, n in zip(given[12:16], norms, strict=True)),
        *(projection, quantized(given[17], "int32", projection.scale / 127)),
        *(variable(hidden), variable(T("int16", (BATCH, UNITS), 2.0**-11)), *norms),
    ]
    node.outputs = [hidden.like()]
    inner = [*(T("int16", (0,), 2.0**-11) for _ in range(4)), T("int8", (0,), 1 / 127)]
    source = graph(node)
    source.outputs = [*node.outputs, *inner]
    model = tables(source)
    main = model.subgraphs[0]
    main.outputs, main.operators[0].intermediates = main.outputs[:1], main.outputs[1:]
    theirs, mine = litert_default(packed(model)), ours(packed(model))
    for _ in range(4):
        values = [x.random(rng)]
        assert_agree(got := mine(values), theirs(values), steps=2)
        assert np.ptp(got[0].astype(int)) > 20


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_basic_lstm(dtype, rng):
    w, bias = weights(rng, 4 * UNITS, FEATURES + UNITS), weights(rng, 4 * UNITS)
    x, cell, sums = (T("float32", (BATCH, n)) for n in (FEATURES, UNITS, 4 * UNITS))
    if dtype == "uint8":
        w, bias = const(w.data * 64 + 128, dtype, 1 / 64, 128), quantized(bias, "int32", 2.0**-13)
        x, cell = T(dtype, x.shape, 1 / 128, 128), T("int16", cell.shape, 2.0**-11)
        sums = T("int16", sums.shape, 2.0**-12)
    hidden = x.like(cell.shape)
    inputs = [x, variable(hidden), w, bias, variable(cell)]
    outputs = [hidden.like(), cell.like(), x.like((BATCH, FEATURES + UNITS)), sums]
    source = graph(op("LSTM", inputs, outputs, "LSTM", activation="TANH", kernel_type=1))
    source.outputs = outputs[:1]
    compare(rng, source, peer=litert_default, steps=1)


@pytest.mark.parametrize(
    ("kinds", "auxiliary"),
    [("plain", "none"), ("coupled peepholes", "weighted"), ("projection clipped", "backward")],
)
def test_bidirectional_lstm(kinds, auxiliary, rng):
    (forward, first, _), (backward, second, _) = direction(rng, kinds), direction(rng, kinds)
    # With merged outputs and the batch first, LiteRT reads past the end of its state.
    time_major = merge = auxiliary != "weighted"
    size = first[0].shape[1]
    x = sequence(FEATURES, time_major)
    more = [w and auxiliary == "weighted" and weights(rng, *w.shape) for w in forward[:4] * 2]
    more = [None if auxiliary == "none" else x.like(), *(w or None for w in more)]
    outputs = [sequence(size * (1 + merge), time_major) for _ in range(2 - merge)]
    inputs = [x, *forward, *backward, *first, *second, *more]
    settings = options(kinds) | {"time_major": time_major, "merge_outputs": merge}
    name, table = "BIDIRECTIONAL_SEQUENCE_LSTM", "BidirectionalSequenceLSTM"
    compare(rng, op(name, inputs, outputs, table, **settings), peer=litert_default)


def rnn_layer(rng):
    return [
        weights(rng, UNITS, FEATURES),
        weights(rng, UNITS, UNITS),
        weights(rng, UNITS),
        state(UNITS),
    ]


@pytest.mark.parametrize("activation", ["NONE", "RELU", "RELU6", "RELU_N1_TO_1", "TANH"])
def test_sequence_rnn(activation, rng):
    x, y = sequence(FEATURES, False), sequence(UNITS, False)
    inputs = [x, *rnn_layer(rng)]
    node = op("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, y, "SequenceRNN", activation=activation)
    compare(rng, node, peer=litert_default, runs=2)


def test_bidirectional_rnn(rng):
    x, extra = sequence(FEATURES, True), [weights(rng, UNITS, FEATURES) for _ in range(2)]
    inputs = [x, *rnn_layer(rng), *rnn_layer(rng), x.like(), *extra]
    outputs, table = [sequence(UNITS, True) for _ in range(2)], "BidirectionalSequenceRNN"
    node = op("BIDIRECTIONAL_SEQUENCE_RNN", inputs, outputs, table, activation="TANH", time_major=1)
    compare(rng, node, peer=litert_default)


def test_a_state_can_be_read_and_set(rng):
    x, (w, r, bias, kept) = T("float32", (BATCH, FEATURES)), rnn_layer(rng)
    node = op("RNN", [x, w, r, bias, kept], kept.like(), "RNN", activation="TANH")
    interpreter = lw.Interpreter(model_content=content(graph(node)))
    start, value = kept.random(rng), x.random(rng)
    interpreter.set_tensor(4, start)
    np.testing.assert_array_equal(interpreter.get_tensor(4), start)
    expected = np.tanh(value @ w.data.T + start @ r.data.T + bias.data)
    assert_agree([*caller(interpreter)([value]), interpreter.get_tensor(4)], [expected] * 2)
