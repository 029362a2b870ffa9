"""The further parts of onnxruntime's interface. Most tests run the same code on both runtimes."""

import os
import pickle

import numpy as np
import onnx
import pytest
from support.helpers import model

import lanewise as lw
from lanewise.formats.onnx import inferred

X = np.arange(200, dtype=np.float32)
ADD = model("g (float[200] x) => (float[200] y) { y = Add(x, w) }", w=X)


@pytest.fixture(params=["lanewise", "onnxruntime"])
def ort(request):
    return pytest.importorskip(request.param)


def external():
    """ADD, with its weights at byte 8 of "w.bin"."""
    proto = onnx.load_from_string(ADD)
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "w.bin", 8, X.nbytes)
    proto.graph.initializer[0].ClearField("raw_data")
    return proto.SerializeToString()


def test_calls_that_clients_make_loosely(ort):
    options = ort.SessionOptions()
    options.intra_op_num_threads = -1
    graph = "g (float[200] x, float s) => (float[200] y) { y = Mul(x, s) }"
    session = ort.InferenceSession(model(graph), options)
    for run_options in None, None, ort.RunOptions():
        feeds = {"x": ort.OrtValue.ortvalue_from_numpy(X), "mask": None, "s": np.float32([3])}
        np.testing.assert_array_equal(session.run(None, feeds, run_options)[0], 3 * X)


def test_a_session_knows_its_source(ort, tmp_path):
    (path := tmp_path / "add.onnx").write_bytes(ADD)
    from_file, from_bytes = ort.InferenceSession(path), ort.InferenceSession(ADD)
    assert (from_file._model_path, from_file._model_bytes) == (str(path), None)
    assert (from_bytes._model_path, from_bytes._model_bytes) == (None, ADD)
    (info,) = from_file.get_input_memory_infos()
    assert (info.name, info.mem_type) == ("Cpu", ort.OrtMemType.DEFAULT)
    assert "CPUExecutionProvider" in [device.ep_name for device in ort.get_ep_devices()]


def test_initializers_are_replaced_and_the_cache_does_not_confuse_them(ort, tmp_path):
    (path := tmp_path / "add.onnx").write_bytes(ADD)
    for factor in 1, 2, 3, 1:
        options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(factor * X)
        options.add_initializer("w" if factor > 1 else "of another model", value)
        (y,) = ort.InferenceSession(path, options).run(None, {"x": X})
        np.testing.assert_array_equal(y, X + factor * X)


@pytest.mark.parametrize("way", ["values", "files", "folder"])
def test_external_weights_come_from_the_caller(ort, way, tmp_path):
    options, data = ort.SessionOptions(), bytes(8) + (2 * X).tobytes()
    value = ort.OrtValue.ortvalue_from_numpy(2 * X)
    if way == "values":
        options.add_external_initializers(["w"], [value])
    elif way == "files":
        options.add_external_initializers_from_files_in_memory(["w.bin"], [data], [len(data)])
    else:
        (tmp_path / "w.bin").write_bytes(data)
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(tmp_path))
    session = ort.InferenceSession(external(), options)
    if ort is lw:
        session = pickle.loads(pickle.dumps(session))
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], 3 * X)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add_initializer", ("w", X[:3]), r"must be float32\[200\], but .* float32\[3\]"),
        ("add_initializer", ("w", X.astype("i4")), r"given as int32\[200\]"),
        ("add_external_initializers", (["w", "v"], [X, X]), 'no initializer "v"'),
        ("add_external_initializers", (["w"], []), "1 names for 0 values"),
        ("add_external_initializers_from_files_in_memory", (["w.bin"], [X], [99]), "which has 99"),
    ],
)
def test_weights_that_do_not_fit_are_refused(method, arguments, message):
    options = lw.SessionOptions()
    with pytest.raises(lw.LanewiseError, match=message):
        getattr(options, method)(*arguments)
        lw.InferenceSession(external(), options)


def test_a_dimension_is_fixed_by_its_denotation(ort):
    proto = onnx.load_from_string(model("g (float[N, M] x) => (float[N, M] y) { y = Abs(x) }"))
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_denotation("Data_Batch", 4)
    session = ort.InferenceSession(proto.SerializeToString(), options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [4, "M"]


@pytest.mark.parametrize(
    ("declared", "body", "shape"),
    [
        ("y", "y = Abs(x)", ["N", 200]),
        ("float[A, B] y", "y = Abs(x)", ["A", 200]),
        ("float[] y", "y = Concat<axis = 0>(x, x)", [None, 200]),
        ("float[?, ?] y", "y = MatMul(x, w)", ["N", 5]),
        ("float[] y", "y = Unsqueeze(x, axes)", ["N", 1, 200]),
    ],
)
def test_outputs_are_inferred(ort, declared, body, shape):
    constants = {"w": np.ones((200, 5), "f"), "axes": [1]}
    content = model(f"g (float[N, 200] x) => ({declared}) {{ {body} }}", **constants)
    (output,) = ort.InferenceSession(content).get_outputs()
    assert (output.name, output.type, output.shape) == ("y", "tensor(float)", shape)


def test_inference_is_lazy_and_cached_and_falls_back_on_what_is_declared(tmp_path, monkeypatch):
    def opened(name):
        path = tmp_path / name
        path.write_bytes(model(f"{name} (float[3] x) => (float[K] y) {{ y = Abs(x) }}"))
        return lw.InferenceSession(path)

    expected = lw.NodeArg("y", "tensor(float)", [3])
    assert pickle.loads(pickle.dumps(opened("known").get_outputs())) == [expected]
    monkeypatch.setattr(inferred, "_CHILD", "raise SystemExit(1)")
    assert opened("known").get_outputs() == [expected]
    assert opened("failing").get_outputs()[0].shape == ["K"]
    monkeypatch.setattr(inferred, "infer", None)
    session = opened("gone")
    assert session.get_outputs()[0].name == "y"
    os.remove(session._model_path)
    assert session.get_outputs()[0].shape == ["K"]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u2", "i8", "?"])
def test_values_cross_dlpack_without_a_copy(ort, dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    for value in map(ort.OrtValue.from_dlpack, (array, array.__dlpack__())):
        assert value.data_ptr() == array.ctypes.data
        assert value.element_type() == onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        np.testing.assert_array_equal(np.from_dlpack(value), array, strict=True)


def test_an_output_is_bound_to_a_capsule(ort):
    session, y = ort.InferenceSession(ADD), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output("y", ort.OrtValue.from_dlpack(y.__dlpack__()))
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(y, 2 * X)
    assert binding.get_outputs_as_ortvaluevector().element_type_at(0) == onnx.TensorProto.FLOAT


@pytest.mark.parametrize(
    ("code", "name", "bits", "numbers"),
    [
        (16, "bfloat16", np.uint16([0x3F80, 0xC000, 0, 0x3F00]), [1, -2, 0, 0.5]),
        (22, "int4", np.uint8([0xE1, 0x70, 0, 0]), [1, -2, 0, 7]),
    ],
)
def test_bits_are_read_as_an_onnx_type(ort, code, name, bits, numbers):
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, code)
    assert (value.element_type(), value.data_type()) == (code, f"tensor({name})")
    session = ort.InferenceSession(
        model(f"g ({name}[4] x) => (float[4] y) {{ y = Cast<to=1>(x) }}")
    )
    assert session.run_with_ort_values(None, {"x": value})[0].numpy().tolist() == numbers


def test_a_run_with_vectors_of_values(ort):
    native = ort if ort is lw else ort.capi._pybind_state
    feeds, fetches = native.OrtValueVector(), native.OrtValueVector()
    feeds.push_back(ort.OrtValue.ortvalue_from_numpy(X)._get_c_value())
    devices = [ort.OrtDevice.make("cpu", 0)._get_c_device()]
    session = ort.InferenceSession(ADD)
    session.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y"], fetches, devices)
    (y,) = fetches.to_dlpacks(ort.OrtValue.from_dlpack)
    np.testing.assert_array_equal(y.numpy(), 2 * X)


def test_other_devices_and_unusable_values_are_refused():
    with pytest.raises(lw.UnsupportedError, match="cuda"):
        lw.OrtDevice.make("cuda", 0)
    with pytest.raises(lw.InvalidInputError, match="list through DLPack"):
        lw.OrtValue.from_dlpack([1])
    with pytest.raises(lw.InvalidInputError, match="float32 cannot be read as bfloat16"):
        lw.OrtValue.ortvalue_from_numpy_with_onnx_type(X, 16)
    with pytest.raises(lw.InvalidInputError, match="read-only"):
        lw.OrtValue.ortvalue_from_numpy(np.frombuffer(X.tobytes(), "f")).update_inplace(X)
