"""RNN, GRU and LSTM, against onnxruntime."""

import ml_dtypes
import numpy as np
import pytest
from support.helpers import function, peer
from support.single_node import agree, normal, one_node, pick, run
from support.steps import arithmetic_of, in_int16, tune
from support.sums import assert_sums, constant_bytes

import lanewise as lw
from lanewise.graph.known import constant
from lanewise.jit.targets import host
from lanewise.ops.onnx.layers.recurrent import gru, lstm, rnn

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
SEEDS = [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))]


def layer(rng, operator, steps, batch, size, directions=1):
    """All the inputs of a node."""
    rows, features = GATES[operator] * size, 11
    inputs = [
        normal(rng, steps, batch, features),
        normal(rng, directions, rows, features) / 4,
        normal(rng, directions, rows, size) / size,
        normal(rng, directions, 2 * rows),
        rng.integers(0, steps + 1, batch, np.int32),
        normal(rng, directions, batch, size),
    ]
    if operator == "LSTM":
        inputs += [normal(rng, directions, batch, size), normal(rng, directions, 3 * size)]
    return inputs


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("operator", GATES)
def test_cells(operator, seed):
    rng = np.random.default_rng([seed, GATES[operator]])
    direction, size = pick(rng, "forward", "reverse", "bidirectional"), pick(rng, 1, 5, 32, 70)
    directions = 1 + (direction == "bidirectional")
    inputs = layer(rng, operator, pick(rng, 1, 6, 7), pick(rng, 1, 3, 9), size, directions)
    inputs[3:] = [pick(rng, x, x, None) for x in inputs[3:]]
    options = {"direction": direction, "hidden_size": size} | pick(rng, {}, {"clip": 0.7})
    if operator != "RNN":
        options["linear_before_reset" if operator == "GRU" else "input_forget"] = seed % 2
    agree(
        operator, *inputs, outputs=2 + (operator == "LSTM"), fixed=pick(rng, [1, 2], []), **options
    )


def test_activations_that_differ_between_directions(rng):
    agree(
        "LSTM",
        *layer(rng, "LSTM", 5, 2, 6, directions=2),
        outputs=3,
        direction="bidirectional",
        hidden_size=6,
        activations=["HardSigmoid", "LeakyRelu", "Softsign", "Sigmoid", "Elu", "Relu"],
        activation_alpha=[0.3, 0.1, 0.8],
        activation_beta=[0.4],
    )


@pytest.mark.parametrize("operator", ["GRU", "LSTM"])
def test_threads_share_a_wide_layer(operator, rng):
    agree(operator, *layer(rng, operator, 4, 6, 260), outputs=2, fixed=[1, 2], hidden_size=260)


@pytest.mark.parametrize(
    ("operator", "size", "batch", "precision", "error"),
    [
        (gru, 260, 11, "float32", 1e-6),
        (lstm, 270, 37, "float32", 1e-6),
        pytest.param(lstm, 200, 1, "fast", 1e-4, marks=in_int16),
    ],
)
def test_large_layers_take_the_faster_steps(
    operator, size, batch, precision, error, monkeypatch, rng
):
    tune(monkeypatch, paired_tile=(8, 2))
    name = operator.__name__.upper()
    x, w, r, *_ = layer(rng, name, 3, batch, size, directions=2)
    both = {"direction": "bidirectional"}
    compiled = function(
        lambda x: operator(x, constant(w), constant(r), **both)[0], precision=precision
    )
    exact = run(name, *(a.astype(np.float64) for a in (x, w, r)), outputs=2, **both)[0]
    np.testing.assert_allclose(compiled.call(x)[0], exact, atol=error)
    assert arithmetic_of(compiled) == {"paired int16" if precision == "fast" else "paired float32"}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("operator", "batch"), [(rnn, 1), (gru, 9), (lstm, 2)])
def test_weights_that_are_exact_at_half_the_width_are_held_so(operator, batch, dtype, rng):
    if dtype is np.float16 and not host().converts_float16:
        pytest.skip("needs an instruction that widens float16")
    name, size = operator.__name__.upper(), 260
    x, w, r, *_ = layer(rng, name, 3, batch, size)
    r = (4 * r).astype(dtype).astype(np.float32)
    compiled = function(lambda x: operator(x, constant(w), constant(r))[0])
    content, feeds = one_node(name, [x, w, r], hidden_size=size)
    np.testing.assert_allclose(compiled.call(x)[0], *peer(content).run(None, feeds), atol=2e-6)
    assert constant_bytes(compiled) < r.nbytes


def test_a_long_sum_of_states_keeps_its_small_terms():
    """Added one by one to the first, each of the others would be rounded away."""
    size = 2100
    r = np.full((1, size, size), 0.99 * 2.0**-24, np.float32)
    r[..., 0] = 1
    x, w, h = np.zeros((1, 3, 1), np.float32), r[..., :1], np.ones((1, 3, size), np.float32)
    _, got = function(lambda x, w, r, h: rnn(x, w, r, initial_h=h, activations=["Relu"])).call(
        x, w, r, h
    )
    assert_sums(got[0], lambda h, r: h[0] @ r[0].T, h, r)


def test_one_plan_serves_every_length(rng):
    compiled = function(lambda x, w, r: lstm(x, w, r)[1])
    for steps in (2, 7, 30):
        x, w, r, *_ = layer(rng, "LSTM", steps, 3, 8)
        wide = run("LSTM", *(a.astype(np.float64) for a in (x, w, r)), outputs=2)[1]
        np.testing.assert_allclose(compiled.call(x, w, r)[0], wide, atol=1e-6)
    assert len(compiled.programs) == 1


def test_refusals(rng):
    x, w, r, bias, *_ = layer(rng, "GRU", 3, 2, 4)
    with pytest.raises(lw.InvalidInputError, match="length is 4, but there are 3 steps"):
        run("GRU", x, w, r, bias, np.int32([1, 4]))
    with pytest.raises(lw.InvalidInputError, match=r"B must be \[1, 24\]"):
        run("GRU", x, w, r, bias[:, 1:])
