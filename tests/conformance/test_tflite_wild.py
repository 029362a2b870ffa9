"""Models from MediaPipe's wheel and from today's converters, against LiteRT and TFLite Micro."""

import subprocess

import numpy as np
import pytest
from support.helpers import shared_file
from support.tflite_extras import litert_default
from support.tflite_helpers import litert, ours

import lanewise as lw
from benchmarks import vision_zoo
from lanewise.export import export_model

pytestmark = pytest.mark.slow

CONVERTED = [
    *(f"{name}_f32" for name in ("atan2", "bilstm", "conv3d", "gru", "mel", "nms", "segment")),
    *("composite_rmsnorm", "dscnn_i8", "tcn_i8"),
]


def mediapipe(name):
    try:
        return vision_zoo.mediapipe_path(name).read_bytes()
    except subprocess.CalledProcessError:
        pytest.skip("needs MediaPipe's wheel")


def inputs_of(model, rng):
    def values(shape, dtype):
        if dtype is np.float32:
            return rng.random(shape, dtype)
        return rng.integers(*((-128, 128) if dtype is np.int8 else (0, 3)), shape).astype(dtype)

    details = lw.Interpreter(model_content=model).get_input_details()
    return [values(port["shape"], port["dtype"]) for port in details]


def assert_close(got, expected, second_opinion=None):
    """Floats agree to 1e-4 of their tensor's range, which for a probability is 1.

    To that comes the distance between two of LiteRT's own answers, if both are given.
    """
    for a, b, other in zip(got, expected, second_opinion or expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        bound = 1e-4 * max(np.abs(b).max(), 1) if b.dtype.kind == "f" else 0
        np.testing.assert_allclose(a, b, rtol=0, atol=bound + np.abs(other - b).max())


@pytest.mark.parametrize("name", vision_zoo.MEDIAPIPE)
def test_mediapipe_s_models(name, rng):
    model = mediapipe(name)
    values = inputs_of(model, rng)
    # This one's mask amplifies rounding: LiteRT's two sets of kernels differ by up to 4e-4 on it.
    reference = litert(model)(values) if name == "pose_landmark_full" else None
    assert_close(ours(model)(values), litert_default(model)(values), reference)


def test_the_operators_that_only_mediapipe_has_are_all_named():
    names = "Landmarks2TransformMatrix.*TransformLandmarks.*TransformTensorBilinear"
    with pytest.raises(lw.UnsupportedError, match=names):
        lw.Interpreter(model_content=mediapipe("face_landmark_with_attention"))


@pytest.mark.filterwarnings("ignore:TFLite Micro gives other numbers")
@pytest.mark.parametrize("name", CONVERTED)
def test_converted_models(name, rng):
    model = shared_file(f"converted/{name}.tflite").read_bytes()
    mine, theirs = ours(model), (litert if name.endswith("i8") else litert_default)(model)
    for _ in range(3):
        values = inputs_of(model, rng)
        assert_close(mine(values), theirs(values))


def test_a_small_keyword_model_fits_in_ten_thousand_bytes(tmp_path):
    source = shared_file("converted/dscnn_i8.tflite")
    assert export_model(source, tmp_path, target="cortex-m4").arena_bytes <= 10_000


def test_a_dynamic_batch_with_dilated_convolutions_gets_its_notice():
    with pytest.warns(UserWarning, match="SPACE_TO_BATCH_ND.*fixed batch"):
        lw.InferenceSession(shared_file("converted/tcn_i8.tflite"))
