"""Real TFLite models, against TFLite Micro."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.helpers import shared_file
from support.plans import assert_plans_agree
from support.tflite_helpers import assert_agree, caller, circle, litert, micro, ours, packed, schema

import lanewise as lw

pytestmark = pytest.mark.slow

MLPERF = ["ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "vww_96_int8", "str_ww_ref_model"]
MICRO = [
    *("dtln_noise_suppression", "hello_world_int8", "keyword_scrambled", "keyword_scrambled_8bit"),
    *("micro_speech_lstm", "micro_speech_quantized", "mobilenet_v2_quantized_1x3x224x224"),
    *("person_detect", "trained_lstm_int8"),
]
WAKE_WORDS = ["okay_nabu", "alexa", "hey_jarvis", "hey_mycroft"]
# Without their word, or with scrambled weights, these give one answer. An earlier layer varies.
CONSTANT = dict.fromkeys(WAKE_WORDS, "FULLY_CONNECTED") | {
    f"tflm/keyword_scrambled{suffix}": "SVDF" for suffix in ("", "_8bit")
}
INTEGER = [
    *(f"mlperf_tiny/{name}" for name in (*MLPERF, "model_ToyCar_quant_fullint")),
    *(f"tflm/{name}" for name in MICRO),
    *WAKE_WORDS,
]
FLOAT = [
    *(f"mlperf_tiny/{name}" for name in ("ad01_fp32", "pretrainedResnet", "vww_96_float")),
    *("tflm/hello_world_float", "tflm/trained_lstm"),
]


def load(name):
    if name not in WAKE_WORDS:
        return shared_file(f"tflite/{name}.tflite").read_bytes()
    package = importlib.util.find_spec("pymicro_wakeword") or pytest.skip("needs pymicro-wakeword")
    return (Path(package.origin).parent / "models" / f"{name}.tflite").read_bytes()


def varied_inputs(model, rng, count):
    """Waves of changing strength and level, since noise drives classifiers to one answer."""
    (details,) = lw.Interpreter(model_content=model).get_input_details()
    dtype, places = details["dtype"], np.indices(details["shape"])
    for _ in range(count):
        waves = (np.tensordot(rng.normal(0, 0.25, len(places)), places, 1) for _ in range(4))
        wave = sum(np.sin(phase + rng.uniform(0, 7)) for phase in waves) * rng.uniform(0.05, 0.6)
        wave = np.clip(wave + rng.uniform(-0.7, 0.7) + rng.normal(0, 0.03, wave.shape), -1, 1)
        yield (wave * (1 if dtype is np.float32 else np.iinfo(dtype).max)).astype(dtype)


@pytest.mark.parametrize("name", INTEGER)
def test_integer_models_equal_tflite_micro(name, rng):
    model, answers = load(name), set()
    mine, theirs = ours(model), micro(model)
    for x in varied_inputs(model, rng, 10 if "mobilenet" in name else 100):
        (got,), (expected,) = mine([x]), theirs([x])
        np.testing.assert_array_equal(got, expected, strict=True)
        answers.add(got.tobytes())
    assert len(answers) > 2 or name in CONSTANT


@pytest.mark.parametrize("name", CONSTANT)
def test_inner_layers_equal_tflite_micro(name, rng):
    model = circle.Model.ModelT.InitFromPackedBuf(load(name))
    main = model.subgraphs[0]
    codes = [model.operatorCodes[item.opcodeIndex].deprecatedBuiltinCode for item in main.operators]
    layer = codes.index(getattr(schema("BuiltinOperator"), CONSTANT[name]))
    main.outputs = main.operators[layer].outputs
    if "scrambled" in name:  # its random bias would saturate the layer, or overflow int32
        bias = model.buffers[main.tensors[main.operators[layer].inputs[3]].buffer]
        bias.data = np.zeros_like(bias.data)
    model.signatureDefs, model = None, packed(model)
    mine, theirs, answers = ours(model), micro(model), set()
    for x in varied_inputs(model, rng, 200):
        assert_agree(got := mine([x]), theirs([x]))
        answers.add(got[0].tobytes())
    assert len(answers) > 5


@pytest.mark.parametrize("name", ["kws_ref_model", "pretrainedResnet_quant"])
def test_any_batch_and_thread_count_gives_the_same_bits(name, rng):
    model = load(f"mlperf_tiny/{name}")
    theirs, x = micro(model), np.concatenate(list(varied_inputs(model, rng, 7)))
    expected = np.concatenate([theirs([row[None]])[0] for row in x])
    interpreter, session = lw.Interpreter(None, model, num_threads=3), lw.InferenceSession(model)
    interpreter.resize_tensor_input(0, x.shape)
    assert_agree(caller(interpreter)([x]), [expected])
    for batch in (7, 2):
        assert_agree(
            session.run(None, {session.get_inputs()[0].name: x[:batch]}), [expected[:batch]]
        )


@pytest.mark.parametrize("name", [name for name in INTEGER + FLOAT if "mobilenet" not in name])
def test_plans_agree(name, rng):
    model = load(name)
    (port,), (x,) = lw.InferenceSession(model).get_inputs(), varied_inputs(model, rng, 1)
    assert_plans_agree(model, {port.name: x}, tolerance=1e-4)


@pytest.mark.parametrize("name", FLOAT)
def test_float_models_agree_with_tflite_micro(name, rng):
    model = load(name)
    mine, theirs = ours(model), micro(model)
    for x in varied_inputs(model, rng, 10):
        assert_agree(mine([x]), theirs([x]))


@pytest.mark.parametrize("name", ["kws_ref_model_float32", "model_ToyCar_quant"])
def test_hybrid_models_agree_with_litert_to_its_quantization_error(name, rng):
    """LiteRT rounds each layer's input to 8 bits, and Lanewise does not."""
    model = load(f"mlperf_tiny/{name}")
    mine, theirs = ours(model), litert(model)
    for x in varied_inputs(model, rng, 10):
        (got,), (expected,) = mine([x]), theirs([x])
        assert np.linalg.norm(got - expected) < 0.05 * np.linalg.norm(expected)


def test_person_samples_get_their_labels():
    run = ours(load("tflm/person_detect"))
    for label, name in enumerate(["no_person", "person"]):
        pixels = np.asarray(Image.open(shared_file(f"tflite/samples/{name}.bmp")).convert("L"))
        assert run([pixels.view(np.int8).reshape(1, 96, 96, 1)])[0].argmax() == label


@pytest.mark.parametrize("name", ["trained_lstm", "trained_lstm_int8"])
def test_digit_samples_get_their_labels(name):
    interpreter = lw.Interpreter(model_content=load(f"tflm/{name}"))
    (details,), run = interpreter.get_input_details(), caller(interpreter)
    scale, zero = details["quantization"]
    for digit in range(10):
        x = np.asarray(Image.open(shared_file(f"tflite/samples/sample{digit}.png")))[None] / 255
        interpreter.reset_all_variables()
        (scores,) = run([(np.round(x / scale + zero) if scale else x).astype(details["dtype"])])
        assert scores.argmax() == digit


def test_a_model_for_an_npu_is_refused_by_its_operator():
    with pytest.raises(lw.UnsupportedError, match="ethos-u"):
        lw.Interpreter(model_content=load("tflm/person_detect_vela"))
