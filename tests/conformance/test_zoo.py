"""Real ONNX models agree with onnxruntime."""

import numpy as np
import pytest
from support.helpers import peer
from support.plans import assert_plans_agree

import lanewise as lw
from benchmarks import zoo
from lanewise.cli.peers import onnxruntime_tensors
from lanewise.runtime import linking

pytestmark = pytest.mark.slow


@pytest.fixture
def linked(monkeypatch):
    """Gains an item for each program that is planned, or read from the cache."""
    made, link = [], linking.link
    monkeypatch.setattr(
        linking, "link", lambda *given, **how: made.append(given) or link(*given, **how)
    )
    return made


def path_of(name):
    try:
        return zoo.ONNX[name].path
    except zoo.UnavailableError as reason:
        pytest.skip(str(reason))


def sessions(name):
    return lw.InferenceSession(path_of(name)), peer(path_of(name))


def error(ours, theirs):
    """The largest difference, as a share of the largest magnitude."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def assert_agree(ours, theirs, feeds, tolerance=1e-4):
    for mine, other in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
        assert error(mine, other) <= tolerance


def described(session):
    return [(port.name, port.type) for port in (*session.get_inputs(), *session.get_outputs())]


@pytest.mark.parametrize("name", sorted(zoo.ONNX.keys() - {"minilm-int8", "piper"}))
def test_each_case_agrees(name):
    ours, theirs = sessions(name)
    assert described(ours) == described(theirs)
    for case in zoo.ONNX[name].cases:
        assert_agree(ours, theirs, zoo.ONNX[name].feeds(case))


@pytest.mark.parametrize("name", ["magika", "minilm", "ocr-direction", "silero-vad"])
def test_plans_agree(name):
    assert_plans_agree(path_of(name).read_bytes(), zoo.ONNX[name].feeds(), tolerance=1e-4)


def test_piper_agrees_up_to_its_vocoder_and_about_as_onnxruntime_does_with_itself_after():
    # The vocoder amplifies last-bit differences: onnxruntime's waveforms with and without its
    # optimisations are up to 2e-4 apart.
    (ours, theirs), squares = sessions("piper"), np.zeros(2)
    latent = "/dec/conv_pre/Conv_output_0"
    for length in (24, 80, 160):
        feeds = zoo.phonemes(length)
        plain = onnxruntime_tensors(zoo.ONNX["piper"].path, feeds, [latent])
        assert error(ours.run([latent], feeds)[0], plain[latent]) <= 1e-4
        (mine,), (other,) = ours.run(None, feeds), theirs.run(None, feeds)
        squares += [np.sum((waveform - other) ** 2) for waveform in (mine, plain["output"])]
    between, within = np.sqrt(squares)
    assert between <= 3 * within


def padded_sentences(rng, batch, length):
    feeds = zoo.sentences(batch, length)
    feeds["attention_mask"] = (np.arange(length) <= rng.integers(length, size=(batch, 1))) * 1
    feeds["token_type_ids"] = rng.integers(2, size=(batch, length))
    return feeds


def test_minilm_needs_no_plan_for_a_new_batch_length_or_mask(rng, linked):
    ours, theirs = sessions("minilm")
    for batch, length in ((1, 1), (1, 7), (3, 1), (2, 9)):
        assert_agree(ours, theirs, padded_sentences(rng, batch, length))
    linked.clear()
    shapes = [(1, 2), (2, 2), (12, 12), (1, 32), (1, 384), (1, 512), (64, 3)]
    for batch, length in [*shapes, *rng.integers(1, (6, 140), (16, 2))]:
        assert_agree(ours, theirs, padded_sentences(rng, batch, length))
    assert not linked


def test_int8_minilm_is_as_close_to_the_float_one_as_in_onnxruntime(rng):
    # Dynamic quantization amplifies last-bit differences, so two correct runs differ widely.
    exact, squares = sessions("minilm")[1], np.zeros(2)
    both = sessions("minilm-int8")
    for batch, length in ((1, 5), (1, 19), (1, 64), (3, 33), (4, 128)):
        feeds = padded_sentences(rng, batch, length)
        (expected,) = exact.run(None, feeds)
        squares += [np.mean((session.run(None, feeds)[0] - expected) ** 2) for session in both]
    ours, theirs = np.sqrt(squares)
    assert ours <= 1.15 * theirs


@pytest.mark.parametrize(("rate", "size"), [(16000, 576), (8000, 288)])
def test_silero_carries_its_state_through_a_stream(rate, size):
    def stream(session):
        state, answers = np.zeros((2, 1, 128), np.float32), []
        for chunk in np.pad(zoo.voice(30 * 576), 5 * 576)[:: 16000 // rate].reshape(-1, 1, size):
            feeds = {"input": chunk, "state": state, "sr": np.array(rate)}
            answer, state = session.run(None, feeds)
            answers.append(answer)
        return np.array(answers)

    ours, theirs = map(stream, sessions("silero-vad"))
    assert np.ptp(theirs) > 0.1
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_beam_search_gives_onnxruntimes_tokens_and_soon_stops_planning(linked):
    session, other = sessions("distilgpt2")
    from examples.beam_search import beam_search

    prompt = zoo.decoder_step(1, 5, 0)["input_ids"][0].tolist()
    beam_search(session, prompt, steps=2)
    linked.clear()
    tokens = beam_search(session, prompt, steps=70)
    assert not linked
    assert tokens == beam_search(other, prompt, steps=70)
    assert len(set(tokens[len(prompt) :])) > 5
