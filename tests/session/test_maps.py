"""Dicts as a model's inputs and outputs."""

import pickle

import numpy as np
import onnx
import pytest
from support.helpers import peer

import lanewise as lw

HEAD = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]> g '


def model(text):
    return onnx.parser.parse_model(HEAD + text).SerializeToString()


def described(session):
    return [(port.type, port.shape) for port in (*session.get_inputs(), *session.get_outputs())]


@pytest.mark.parametrize(
    ("kind", "labels"), [("int64", "int64s = [7, -1, 3]"), ("string", 'strings = ["b", "", "a"]')]
)
def test_zip_map_gives_a_dict_for_each_row(rng, kind, labels):
    text = f"""(float[N, 3] x) => (seq(map({kind}, float)) y) {{
        scores = Neg(x)  zipped = ai.onnx.ml.ZipMap<classlabels_{labels}>(scores)
        y = Identity(zipped) }}"""
    ours = pickle.loads(pickle.dumps(lw.InferenceSession(model(text))))
    theirs = peer(model(text.replace("zipped =", "y =").replace("y = Identity(zipped)", "")))
    assert described(ours) == described(theirs)
    for rows in (0, 1, 8, 50):
        feeds = {"x": rng.normal(size=(rows, 3)).astype(np.float32)}
        assert ours.run(None, feeds) == theirs.run(None, feeds)
    scores, zipped = ours.run(["scores", "zipped"], feeds)
    assert [list(row.values()) for row in zipped] == scores.tolist()


VECTORIZER = """(map(string, float) x, float[1] by) => (float[N, 4] y) {
    row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "c", "b", "z"]>(x)
    y = Mul(row, by) }"""


def test_dict_vectorizer():
    ours, theirs, by = lw.InferenceSession(model(VECTORIZER)), peer(model(VECTORIZER)), [2.0]
    assert described(ours)[0] == described(theirs)[0]
    feeds = {"by": np.float32(by), "x": {"c": 8.0, "a": 4.5, "unknown": 1.0}}
    np.testing.assert_array_equal(ours.run(None, feeds)[0], theirs.run(None, feeds)[0], strict=True)
    (rows,) = ours.run(None, {"x": [{"z": 1}, {}, {"b": np.float32(3)}], "by": by})
    assert rows.tolist() == [[0, 0, 0, 2], [0, 0, 0, 0], [0, 0, 6, 0]]


@pytest.mark.parametrize(
    ("given", "message"),
    [({1: 1.0}, 'the int "1"'), ({"a": "1"}, 'to the str "1"'), (np.ones(4), "must be a dict")],
)
def test_a_map_of_other_types_is_refused(given, message):
    with pytest.raises(lw.InvalidInputError, match=message):
        lw.InferenceSession(model(VECTORIZER)).run(None, {"x": given, "by": [1.0]})


def test_cast_map():
    session = lw.InferenceSession(
        model("""(map(int64, string) x) => (float[1, N] a, int64[1, 5] b, string[1, 4] c) {
        a = ai.onnx.ml.CastMap(x)
        b = ai.onnx.ml.CastMap<map_form = "SPARSE", max_map = 5, cast_to = "TO_INT64">(x)
        c = ai.onnx.ml.CastMap<map_form = "SPARSE", max_map = 4, cast_to = "TO_STRING">(x) }""")
    )
    results = [result.tolist() for result in session.run(None, {"x": {3: "-2", 1: "7"}})]
    assert results == [[[7, -2]], [[0, 7, 0, -2, 0]], [["", "7", "", "-2"]]]
    with pytest.raises(lw.InvalidInputError, match="the key 4, but max_map is 4"):
        session.run(None, {"x": {4: "1"}})


def test_maps_elsewhere_are_all_named_at_load():
    content = model("""(seq(map(int64, float)) many, map(int64, float) one, float[1, 1] x)
        => (map(int64, float) same, int64 count) {
        zipped = ai.onnx.ml.ZipMap<classlabels_int64s = [1]>(x)
        count = SequenceLength(zipped)  same = Identity(one) }""")
    listed = 'input "many", SequenceLength node "count", output "same"'
    with pytest.raises(lw.UnsupportedError, match=listed):
        lw.InferenceSession(content)
