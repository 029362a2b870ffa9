"""ONNX files as people save them, and as they should not be."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.helpers import model, session

import lanewise as lw
from lanewise import backend

ADD = "g (float[100] x) => (float[100] y) { y = Add(x, w) }"
WEIGHTS = np.arange(100, dtype=np.float32)
HEADER = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>'
FUNCTION = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'


def parsed(text):
    return lw.InferenceSession(onnx.parser.parse_model(HEADER + text).SerializeToString())


def save_with_external_data(folder, **entries):
    folder.mkdir(exist_ok=True)
    proto = onnx.load_from_string(model(ADD, w=WEIGHTS))
    (tensor,) = proto.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in ({"location": "données.bin", "offset": 3} | entries).items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "données.bin").write_bytes(b"pad" + WEIGHTS.tobytes())
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def check_adds_weights(loaded):
    np.testing.assert_array_equal(loaded.run(None, {"x": WEIGHTS})[0], 2 * WEIGHTS)


def test_external_data_by_a_bare_name_outlives_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(save_with_external_data(tmp_path / "模型").parent)
    loaded = lw.InferenceSession("model.onnx")
    (tmp_path / "模型" / "données.bin").write_bytes(b"")
    check_adds_weights(loaded)


def link(path, target):
    with contextlib.suppress(OSError):  # Windows asks for a privilege
        path.symlink_to(target)
    if not path.is_symlink():
        pytest.skip("this system makes no symbolic links")


def test_external_data_in_a_cache_of_links(tmp_path):
    blobs, snapshot = save_with_external_data(tmp_path / "blobs").parent, tmp_path / "snapshot"
    snapshot.mkdir()
    for number, file in enumerate(list(blobs.iterdir())):
        link(snapshot / file.name, file.rename(blobs / str(number)))
    check_adds_weights(lw.InferenceSession(snapshot / "model.onnx"))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../outside.bin"}, "not in the model's folder"),
        ({"location": "..\\outside.bin"}, "not in the model's folder"),
        ({"location": "{root}/outside.bin"}, "not in the model's folder"),
        ({"location": "link.bin"}, "links out"),
        ({"location": "absent.bin"}, "not beside"),
        ({"offset": 4}, "400 bytes"),
        ({"offset": -1}, "400 bytes"),
        ({"length": 8}, "400 bytes"),
        ({"offset": "many"}, "many"),
    ],
)
def test_bad_external_data_is_refused(entries, message, tmp_path):
    (tmp_path / "outside.bin").write_bytes(bytes(999))
    entries = {key: str(value).format(root=tmp_path) for key, value in entries.items()}
    path = save_with_external_data(tmp_path / "model", **entries)
    if "link.bin" in entries.values():
        link(path.parent / "link.bin", tmp_path / "outside.bin")
    with pytest.raises(lw.InvalidModelError, match=f'tensor "w".*{message}'):
        lw.InferenceSession(path)


def test_external_data_needs_a_path(tmp_path):
    with pytest.raises(lw.InvalidModelError, match="opened by its path"):
        lw.InferenceSession(save_with_external_data(tmp_path).read_bytes())


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_tensors(indices):
    values = numpy_helper.from_array(np.float32([7, 8]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    proto = onnx.load_from_string(model("g () => (float[2, 3] y) { y = Add(w, c) }"))
    proto.graph.sparse_initializer.append(sparse)
    proto.graph.node.append(helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    assert backend.run_model(proto, [])["y"].tolist() == [[0, 14, 0], [0, 0, 16]]


def test_functions_with_attributes_defaults_and_absent_inputs():
    called = parsed(f"""g (float[2] x) => (float[2] y, float[2] t) {{
        y = local.Twice<slope = 0.5>(x)
        t = local.Leak(x)
    }}
    {FUNCTION} Twice <slope> (x) => (y) {{
        t = local.Leak<alpha: float = @slope>(x)
        y = local.Leak<alpha: float = @slope>(t)
    }}
    {FUNCTION} Leak <alpha: float = 2.0> (x, low) => (y) {{
        t = LeakyRelu<alpha: float = @alpha>(x)
        y = Clip(t, low)
    }}""")
    assert [y.tolist() for y in called.run(None, {"x": [-8, 3]})] == [[-2, 3], [-16, 3]]


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(lw.LimitError, match="nest"):
        parsed(f"""g (float x) => (float y) {{ y = local.F(x) }}
        {FUNCTION} F (x) => (y) {{ y = local.F(x) }}""")


def test_functions_may_not_expand_without_bound(monkeypatch):
    monkeypatch.setattr("lanewise.formats.onnx.reader.MOST_EXPANDED_NODES", 1000)
    doubling = "".join(
        f"{FUNCTION} F{n} (x) => (y) {{ t = local.F{n + 1}(x) y = local.F{n + 1}(t) }}"
        for n in range(30)
    )
    with pytest.raises(lw.LimitError, match="1,000 nodes"):
        parsed("g (float x) => (float y) { y = local.F0(x) }" + doubling)


def test_a_name_inside_a_branch_does_not_displace_an_output():
    shadowed = session("""g (bool c, float x) => (float y) {
        t = If(c) <then_branch = a () => (float y) { y = Neg(x) },
                   else_branch = b () => (float x) {}>
        y = Add(t, t)
    }""")
    assert [shadowed.run(["y"], {"c": c, "x": 2.0})[0] for c in (True, False)] == [-4, 4]


def test_old_opsets_keep_their_meaning():
    old = session(
        """g (float[1, 4] x) => (float[?] y, float[?] mask) {
        s = Slice<starts = [1], ends = [9], axes = [1]>(x)
        p = Pad<pads = [0, 1, 0, 0], value = 9.0>(s)
        c = Clip<max = 3.5>(p)
        q = Squeeze<axes = [0]>(c)
        y, mask = Dropout<ratio = 0.5>(q)
    }""",
        opset=7,
    )
    y, mask = old.run(None, {"x": [[1, 2, 3, 4]]})
    assert (y.tolist(), mask.tolist(), mask.dtype) == ([3.5, 2, 3, 3.5], [1] * 4, np.float32)


@pytest.mark.parametrize(
    ("nodes", "opset", "error", "message"),
    [
        ("y = Add(x, x)", 6, lw.UnsupportedError, "opset 6; the oldest supported is 7"),
        ("y = Add(x, x)", 99, lw.UnsupportedError, "opset 99; the newest"),
        ("y = Add(x, z)", 21, lw.InvalidModelError, '"z", which nothing defines'),
        ("y = Add(x, t) t = Neg(y)", 21, lw.InvalidModelError, "depends on itself"),
        ("y = Neg(x) y = Abs(x)", 21, lw.InvalidModelError, '"y" is defined twice'),
        ("y = Add(x)", 21, lw.InvalidModelError, "1 inputs, but takes at least 2"),
        ("y = Neg<k = 1>(x)", 21, lw.InvalidModelError, 'unknown attribute "k"'),
        ('y = Flatten<axis = "1">(x)', 21, lw.InvalidModelError, "axis must be INT"),
        ("y = Constant()", 21, lw.InvalidModelError, "one value"),
        ("y = If(x)", 21, lw.InvalidModelError, "two branches"),
    ],
)
def test_refusals(nodes, opset, error, message):
    with pytest.raises(error, match=message):
        session(f"g (float[2] x) => (float[2] y) {{ {nodes} }}", opset)


def damage(seed, count):
    """Load and run copies of a model with a few bytes changed. Returns how many of them ran."""
    content = model(
        """g (float[2, n] x, bool c) => (float[?, ?] y) {
        k = Constant<value_ints = [1, 0]>()
        a = Gather<axis = 0>(x, k)
        b = Cast<to = 1>(w)
        t = Transpose<perm = [1, 0]>(a)
        u = If(c) <then_branch = p () => (float r) { r = Mul(t, b) },
                   else_branch = q () => (float r) { r = LeakyRelu<alpha = 0.5>(t) }>
        y = Concat<axis = 1>(u, t)
    }""",
        w=np.int32([2, 3]),
    )
    rng, ran = np.random.default_rng(seed), 0
    for _ in range(count):
        damaged = np.frombuffer(content, np.uint8).copy()
        places = rng.integers(0, len(damaged), rng.integers(1, 3))
        damaged[places] ^= rng.choice(np.uint8([1, 2, 4, 8, 16, 32, 128, 255]), len(places))
        with contextlib.suppress(lw.LanewiseError):
            loaded = lw.InferenceSession(damaged.tobytes())
            ran += bool(loaded.run(None, {"x": np.ones((2, 3), np.float32), "c": True}))
    return ran


def test_a_damaged_file_runs_or_is_refused():
    assert 0 < damage(0, 1000) < 1000


def test_backend_runs_a_single_node():
    node = helper.make_node("Sub", ["a", "b"], ["c"])
    assert backend.run_node(node, [np.int8([5, 1]), np.int8(2)])["c"].tolist() == [3, -1]
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:0")


def test_strings_that_are_made_while_planning_last_beyond_the_first_run():
    text = "g () => (string[2] t) { t = Cast <to = 8> (x) }"
    casting = lw.InferenceSession(model(text, x=np.array([1, 20])))
    assert [casting.run(None, {})[0].tolist() for _ in range(2)] == [["1", "20"]] * 2
