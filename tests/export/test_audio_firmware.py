"""From samples to a keyword in one program: an exported audio front end feeds an exported model."""

import subprocess

import numpy as np
import pytest
from support.helpers import shared_file
from support.tflite_extras import custom, file_of
from support.tflite_helpers import T, const, graph, micro, op

from benchmarks import emulators
from lanewise.export import export_model

pytestmark = pytest.mark.slow

WINDOW, STEP, FRAMES, CHANNELS = 480, 320, 49, 40
PROGRAM = """
#include <stdio.h>
#include "front.h"
#include "words.h"
static _Alignas(64) char front[FRONT_ARENA_BYTES], words[WORDS_ARENA_BYTES];
static int16_t samples[16000];
static int8_t features[WORDS_INPUT0_ELEMENTS], scores[WORDS_OUTPUT0_ELEMENTS];

int main(void) {
    FILE *in = fopen("samples.bin", "rb"), *out = fopen("scores.bin", "wb");
    int failed = 0;
    front_init(front);
    words_init(words);
    while (fread(samples, sizeof samples, 1, in)) {
        for (int frame = 0; frame < 49; frame++)
            failed |= front_run(front, samples + 320 * frame, features + 40 * frame);
        failed |= words_run(words, features, scores);
        fwrite(features, sizeof features, 1, out);
        fwrite(scores, sizeof scores, 1, out);
    }
    return fclose(out) | failed;
}
"""


def mel_bands():
    """The inputs of a filter bank from 125 to 7500 Hz."""
    mels = np.log1p(np.array([125, 7500, *np.arange(257) * 16000 / 512]) / 700)
    places = (mels[2:] - mels[0]) / (mels[1] - mels[0]) * (CHANNELS + 1)
    rising = np.round(4096 * (places % 1))
    edges = np.searchsorted(places, np.arange(CHANNELS + 2))
    parts = 4096 - rising, rising, edges[:-1], edges[:-1], np.diff(edges)
    return [const(part, "int16") for part in parts]


def gains():
    """Parabolas through 2^21 / (level / 128 + 80)^0.95, one for each length in bits."""

    def gain(level):
        return min(round(2**21 * (level / 128 + 80) ** -0.95), 32767)

    points = [gain(0), gain(1)]
    for bits in range(1, 32):
        low, middle, high = (gain(2**bits * share) for share in (1, 1.5, 2))
        slope = 4 * (middle - low) - (high - low)
        points += [low, slope, high - low - slope, 0]
    return const(points[:125], "int16")


def front_end():
    x, shaped, scaled, spectrum = (T("int16", (n,)) for n in (WINDOW, WINDOW, WINDOW, 514))
    bits, energy, sums = T("int32", ()), T("uint32", (257,)), T("uint64", (CHANNELS,))
    roots, clean, noise, even = (T("uint32", (CHANNELS,)) for _ in range(4))
    logs, features = T("int16", (CHANNELS,), 1 / 666), T("int8", (CHANNELS,), 1 / 256, -128)
    hann = const(4096 * np.sin(np.pi * (np.arange(WINDOW) + 0.5) / WINDOW) ** 2, "int16")
    smoothing = {"smoothing": 409, "one_minus_smoothing": 15975, "smoothing_bits": 10}
    smoothing |= {"alternate_smoothing": 983, "alternate_one_minus_smoothing": 15401}
    smoothing |= {"min_signal_remaining": 819, "spectral_subtraction_bits": 14, "clamping": False}
    subtraction = "SignalFilterBankSpectralSubtraction"
    steps = graph(
        custom("SignalWindow", [x, hann], shaped, shift=12),
        custom("SignalFftAutoScale", [shaped], [scaled, bits]),
        custom("SignalRfft", [scaled], spectrum, T=7, fft_length=512),
        custom("SignalEnergy", [spectrum], energy, start_index=0, end_index=257),
        custom("SignalFilterBank", [energy, *mel_bands()], sums, num_channels=CHANNELS),
        custom("SignalFilterBankSquareRoot", [sums, bits], roots),
        custom(subtraction, [roots], [clean, noise], num_channels=CHANNELS, **smoothing),
        custom("SignalPCAN", [clean, noise, gains()], even, snr_shift=6),
        custom("SignalFilterBankLog", [even], logs, input_correction_bits=3, output_scale=64),
        op("QUANTIZE", [logs], features),
    )
    return file_of(steps)


def sounds(rng, count):
    """Seconds of gliding tones that swell and fade, over noise."""
    time = np.arange(16000) / 16000
    for _ in range(count):
        pitches = rng.uniform(100, 3000, (4, 1)) + rng.uniform(-90, 900, (4, 1)) * time
        swells = np.exp(-(((time - rng.uniform(0.2, 0.8, (4, 1))) / 0.1) ** 2))
        tones = (swells * np.sin(2 * np.pi * pitches * time)).sum(0)
        yield (tones * rng.uniform(100, 7000) + rng.normal(0, 30, 16000)).astype(np.int16)


@pytest.mark.parametrize("target", ["host", "cortex-m4", "cortex-m55"])
def test_the_firmware_hears_what_tflite_micro_hears(target, tmp_path, rng):
    if lacking := emulators.missing(target):
        pytest.skip(f"needs {lacking}")
    front, words = (
        front_end(),
        shared_file("tflite/tflm/micro_speech_quantized.tflite").read_bytes(),
    )
    listen, judge, seconds, expected = micro(front), micro(words), list(sounds(rng, 4)), []
    for samples in seconds:
        frames = [listen([samples[STEP * n :][:WINDOW]])[0] for n in range(FRAMES)]
        features = np.concatenate(frames)[None]
        expected.append(np.append(features, judge([features])[0]))
    assert len({record[-4:].tobytes() for record in expected}) > 2

    exported = export_model(front, tmp_path, target=target, name="front")
    export_model(words, tmp_path, target=target, name="words")
    (tmp_path / "main.c").write_text(PROGRAM)
    np.array(seconds).tofile(tmp_path / "samples.bin")
    build, start = ["cc"], ["./main"]
    if target != "host":
        board = emulators.BOARDS[target][0]
        build = ["arm-none-eabi-gcc", *exported.compiler_flags.split(), "--specs=rdimon.specs"]
        build += ["-nostartfiles", "-Wl,-z,noexecstack", "-T", emulators.FIRMWARE / "board.ld"]
        build += [emulators.FIRMWARE / "startup.c"]
        start = ["qemu-system-arm", "-M", board, "-nographic", "-semihosting", "-kernel", "main"]
    subprocess.run([*build, "main.c", "front.o", "words.o", "-o", "main"], cwd=tmp_path, check=True)
    subprocess.run(start, cwd=tmp_path, check=True, stdin=subprocess.DEVNULL, timeout=120)
    got = np.fromfile(tmp_path / "scores.bin", np.int8).reshape(len(seconds), -1)
    np.testing.assert_array_equal(got, expected)
