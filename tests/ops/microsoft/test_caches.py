"""The kinds of key-value cache, step by step against onnxruntime, and in place."""

import numpy as np
import pytest
from support.helpers import peer
from support.single_node import normal, one_node, run

import lanewise as lw

GQA = "com.microsoft.GroupQueryAttention"
HEADS = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}


def step_inputs(rng, caches, lengths, new, total=None, valid=None, bias=None):
    """For sequences that have `lengths` after the step."""
    projected = [normal(rng, len(lengths), new, 16 * heads) for heads in (4, 2, 2)]
    sizes = np.int32(lengths) - 1, np.int32(total or max(lengths))
    angles = normal(np.random.default_rng(0), 2, 700, 8)
    last = [] if valid is None else [*[None] * 5, np.int32(valid)]
    return [*projected, *caches, *sizes, *angles, None, bias, *last]


def both(inputs, **attributes):
    content, feeds = one_node(GQA, inputs, do_rotary=1, **HEADS, **attributes)
    return lw.InferenceSession(content).run(None, feeds), peer(content).run(None, feeds)


def run_bound(session, feeds, caches):
    binding = session.io_binding()
    binding.bind_output("y0")
    for name, cache in zip(("y1", "y2"), caches, strict=True):
        binding.bind_output(name, "cpu", 0, cache.dtype, cache.shape, cache.ctypes.data)
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


def close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("window", "capacity"), [(3, 7), pytest.param(4, 4, marks=pytest.mark.slow)]
)
def test_a_sliding_cache_keeps_what_onnxruntime_keeps(window, capacity, rng):
    caches, length = normal(rng, 2, 1, 2, capacity, 16), 0
    for new in 3, 2, 9, 2, 3:
        length += new
        inputs = step_inputs(rng, caches, [length], new, bias=normal(rng, 1, 1, new, length))
        got, wanted = both(inputs, sliding_window_cache=1, local_window_size=window)
        slack = capacity - window + 1
        held = length - slack * -(-max(length - capacity, 0) // slack)
        close(got[0], wanted[0])
        close(np.stack(got[1:])[..., :held, :], np.stack(wanted[1:])[..., :held, :])
        caches = got[1:]


def test_padded_chunks_of_a_batch(rng):
    lengths, valid = [7, 4, 2], [4, 0, 2]
    inputs = step_inputs(rng, normal(rng, 2, 3, 2, 12, 16), lengths, 4, total=12, valid=valid)
    inputs[2][2, 2:] = np.nan  # padding
    got = both(inputs)[0]
    inputs[2][2, 2:] = 0
    wanted = both(inputs)[1]
    for entry, (length, count) in enumerate(zip(lengths, valid, strict=True)):
        close(got[0][entry, :count], wanted[0][entry, :count])
        for ours, theirs in zip(got[1:], wanted[1:], strict=True):
            close(ours[entry, :, :length], theirs[entry, :, :length])
    inputs[-1] = np.int32([5, 0, 2])
    with pytest.raises(lw.InvalidInputError, match="query_seqlens must be at most"):
        both(inputs)


@pytest.mark.parametrize(("lengths", "new"), [([601, 258], 1), ([515], 5), ([540], 70)])
@pytest.mark.parametrize("window", [-1, 100])
def test_a_long_growing_cache(lengths, new, window, rng):
    caches = normal(rng, 2, len(lengths), 2, lengths[0] - new, 16)
    got, wanted = both(step_inputs(rng, caches, lengths, new), local_window_size=window)
    for ours, theirs in zip(got, wanted, strict=True):
        close(ours, theirs)


def test_a_shared_buffer_is_updated_in_place_or_not_at_all(rng):
    caches = normal(rng, 2, 1, 2, 8, 16)
    content, feeds = one_node(GQA, step_inputs(rng, caches, [6], 2), do_rotary=1, **HEADS)
    wanted, before = peer(content).run(None, feeds), caches.copy()
    session = lw.InferenceSession(content)
    for last, total in (8, 9), (8, 8):  # past the capacity, and past the total
        with pytest.raises(lw.InvalidInputError):
            run_bound(
                session, feeds | {"x5": np.int32([last]), "x6": np.array(total, np.int32)}, caches
            )
        assert np.array_equal(caches, before)
    close(run_bound(session, feeds, caches), wanted[0])
    close(caches[..., :6, :], np.stack(wanted[1:])[..., :6, :])
    assert np.array_equal(caches[..., 6:, :], before[..., 6:, :])


def test_attention_on_a_shared_buffer_is_attention_on_its_used_part(rng):
    """onnxruntime's CPU kernel takes only the growing form."""
    inputs, cache = (
        [normal(rng, 2, 3, 6), normal(rng, 6, 48), normal(rng, 48), None],
        normal(rng, 2, 2, 2, 9, 8),
    )
    settings = {"num_heads": 2, "unidirectional": 1, "outputs": 2}
    content, feeds = one_node("com.microsoft.Attention", [*inputs, cache[..., :4, :]], **settings)
    wanted = peer(content).run(None, feeds)
    settings["past_present_share_buffer"] = 1
    out, present = run("com.microsoft.Attention", *inputs, cache, None, np.int32([4]), **settings)
    close(out, wanted[0])
    close(present, np.concatenate([wanted[1], cache[..., 7:, :]], 3))
    with pytest.raises(
        lw.LanewiseError, match="past_sequence_length is 7, but must be from 0 to 6"
    ):
        run("com.microsoft.Attention", *inputs, cache, None, np.int32([7]), **settings)


@pytest.mark.parametrize("new", [1, pytest.param(66, marks=pytest.mark.slow)])
def test_a_float16_cache_is_updated_in_place(new, rng):
    caches = np.float16(normal(rng, 2, 1, 2, 90, 16))
    inputs = step_inputs(rng, caches, [80], new)
    inputs = [np.float16(x) if x is not None and x.dtype == np.float32 else x for x in inputs]
    content, feeds = one_node(GQA, inputs, do_rotary=1, **HEADS)
    wanted, before = peer(content).run(None, feeds), caches.copy()
    out = run_bound(lw.InferenceSession(content), feeds, caches)
    np.testing.assert_allclose(out, wanted[0], atol=4e-3)
    np.testing.assert_allclose(caches[..., :80, :], np.stack(wanted[1:])[..., :80, :], atol=8e-3)
    assert np.array_equal(caches[..., 80:, :], before[..., 80:, :])  # a copy would have zeros


def test_attention_does_not_read_the_unused_part_of_a_cache(rng):
    q, (k, v), counts = normal(rng, 2, 2, 1, 8), normal(rng, 2, 2, 1, 300, 8), np.int64([5, 260])
    content, feeds = one_node("Attention", [q, k, v, None, None, None, counts], opset=24)
    (wanted,) = peer(content).run(None, feeds)
    for cache in k, v:
        cache[0, :, 5:] = cache[1, :, 260:] = np.nan
    close(lw.InferenceSession(content).run(None, feeds)[0], wanted)
