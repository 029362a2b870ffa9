"""TFLite Micro's signal operators against TFLite Micro, bit for bit."""

import numpy as np
import pytest
from support.tflite_extras import custom, file_of
from support.tflite_helpers import T, assert_agree, const, micro, ours

import lanewise as lw


def any_size(rng, tensor):
    """Values of every length in bits."""
    if tensor.dtype == "float32":
        return tensor.random(rng)
    limits = np.iinfo(tensor.dtype)
    values = rng.integers(limits.min, limits.max, tensor.shape, tensor.dtype, endpoint=True)
    shifts = rng.integers(0, limits.bits, pick_shape(rng, tensor.shape)).astype(tensor.dtype)
    return np.asarray(values >> shifts)


def pick_shape(rng, shape):
    return shape if rng.random() < 0.6 else ()


def agree(rng, node, runs=30, inputs=None, kept=lambda outputs: outputs):
    model = file_of(node)
    theirs, mine = micro(model), ours(model)
    for _ in range(runs):
        values = inputs() if inputs else [any_size(rng, t) for t in node.inputs if t.data is None]
        assert_agree(kept(mine(values)), kept(theirs(values)))


def if_valid(outputs):
    return outputs if outputs[1] else outputs[1:]


def test_window(rng):
    x, weights = T("int16", (2, 37)), const(rng.integers(-9000, 9000, 37), "int16")
    agree(rng, custom("SignalWindow", [x, weights], x.like(), shift=12))


def test_auto_scale(rng):
    x = T("int16", (45,))
    node = custom("SignalFftAutoScale", [x], [x.like(), T("int32", ())])
    agree(rng, node, inputs=lambda: [np.maximum(any_size(rng, x), -32767)], runs=60)
    agree(rng, node, inputs=lambda: [np.zeros(45, np.int16)], runs=1)


@pytest.mark.parametrize(
    ("dtype", "code", "length"),
    [("int16", 7, 4), ("int16", 7, 64), ("int16", 7, 512), ("int32", 2, 32), ("float32", 0, 20)],
)
def test_fourier_transforms(dtype, code, length, rng):
    spectrum, options = T(dtype, (2, length + 2)), {"T": code, "fft_length": length}
    agree(rng, custom("SignalRfft", [T(dtype, (2, length - 1))], spectrum, **options))
    agree(rng, custom("SignalIrfft", [spectrum], T(dtype, (2, length)), **options))


def test_an_integer_transform_is_the_real_one_over_its_length(rng):
    x = rng.integers(-20000, 20000, 128).astype(np.int16)
    node = custom("SignalRfft", [T("int16", (128,))], T("int16", (130,)), T=7, fft_length=128)
    (got,) = ours(file_of(node))([x])
    np.testing.assert_allclose(got, (np.fft.rfft(x) / 128).view(float), atol=4)


def test_energy(rng):
    node = custom(
        "SignalEnergy", [T("int16", (66,))], T("uint32", (33,)), start_index=3, end_index=30
    )
    agree(rng, node, kept=lambda outputs: [outputs[0][3:30]])


def filter_bank(rng, bins):
    widths = rng.integers(0, 12, 8)
    layout = rng.integers(0, 30, 8), np.cumsum(widths) - widths, widths
    layout[0][0], widths[0] = 29, 11
    weights = [const(rng.integers(-99, 4096, 100), "int16") for _ in range(2)]
    inputs = [T("uint32", (bins,)), *weights, *(const(part, "int16") for part in layout)]
    return custom("SignalFilterBank", inputs, T("uint64", (7,)), num_channels=7)


def test_filter_bank(rng):
    agree(rng, filter_bank(rng, 40))


def test_a_band_past_the_spectrum_is_refused(rng):
    with pytest.raises(lw.LanewiseError, match="bands do not lie within"):
        ours(file_of(filter_bank(rng, 39)))([np.zeros(39, np.uint32)])


def test_square_root(rng):
    x = T("uint64", (50,))
    ends = np.uint64([0, 1, 2, 3, 2**32 - 1, 2**32, 2**64 - 1, 65535 * 65536, 65535 * 65536 + 1])

    def inputs():
        return [np.append(ends, any_size(rng, x)[9:]), np.array(rng.integers(3), np.int32)]

    node = custom("SignalFilterBankSquareRoot", [x, T("int32", ())], T("uint32", (50,)))
    agree(rng, node, inputs=inputs)


@pytest.mark.parametrize("clamping", [False, True])
def test_spectral_subtraction(clamping, rng):
    x = T("uint32", (13,))
    options = {"smoothing": 409, "one_minus_smoothing": 15975, "smoothing_bits": 10}
    options |= {"alternate_smoothing": 983, "alternate_one_minus_smoothing": 15401}
    options |= {"min_signal_remaining": 819, "spectral_subtraction_bits": 14, "num_channels": 13}
    name = "SignalFilterBankSpectralSubtraction"
    agree(rng, custom(name, [x], [x.like(), x.like()], clamping=clamping, **options))


def test_gain_control(rng):
    x, gains = T("uint32", (90,)), const(rng.integers(-2000, 20000, 125), "int16")
    agree(rng, custom("SignalPCAN", [x, x.like(), gains], x.like(), snr_shift=6))


@pytest.mark.parametrize("scale", [64, 1600])
def test_logarithm(scale, rng):
    x, y = T("uint32", (5000,)), T("int16", (5000,))
    agree(rng, custom("SignalFilterBankLog", [x], y, input_correction_bits=3, output_scale=scale))


@pytest.mark.parametrize("length", [0, 3, 17])
def test_delay(length, rng):
    agree(rng, custom("SignalDelay", [T("int16", (2, 7))], T("int16", (2, 7)), delay_length=length))


@pytest.mark.parametrize("prefill", [False, True])
@pytest.mark.parametrize(("size", "step"), [(11, 3), (6, 6)])
def test_framer(size, step, prefill, rng):
    outputs = [T("int16", (2, 6 // step, size)), T("bool", ())]
    options = {"frame_size": size, "frame_step": step, "prefill": prefill}
    agree(rng, custom("SignalFramer", [T("int16", (2, 6))], outputs, **options), kept=if_valid)


@pytest.mark.parametrize(("left", "right", "step"), [(0, 0, 1), (2, 1, 3), (1, 2, 1)])
def test_stacker(left, right, step, rng):
    outputs = [T("int16", (5 * (left + right + 1),)), T("bool", ())]
    options = {"stacker_left_context": left, "stacker_right_context": right, "stacker_step": step}
    node = custom("SignalStacker", [T("int16", (5,))], outputs, num_channels=5, **options)
    agree(rng, node, kept=if_valid)


@pytest.mark.parametrize(("dtype", "code"), [("int16", 7), ("float32", 0)])
def test_overlap_add(dtype, code, rng):
    x = T(dtype, (2, 3, 11))
    node = custom("SignalOverlapAdd", [x], T(dtype, (2, 12)), T=code, frame_step=4)
    agree(rng, node, inputs=lambda: [x.random(rng)])
