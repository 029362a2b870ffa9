"""A table as people save it gives the result of a clean one, or a message with the cause."""

from pathlib import Path

import duckdb
import numpy as np
import onnx
import pytest

HEAD = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]> g '
NAMED = """(float[N, 1] fare__eur_, int64[N, 1] deck, string[N, 1] city)
    => (seq(map(string, float)) y) {
    fare = ai.onnx.ml.Imputer<imputed_value_floats = [-1.0], replaced_value_float = nan>(fare__eur_)
    code = ai.onnx.ml.LabelEncoder<keys_strings = ["Köln", "NA"], values_floats = [1.0, 2.0]>(city)
    real = Cast<to = 1>(deck)  all = Concat<axis = 1>(fare, real, code)
    y = ai.onnx.ml.ZipMap<classlabels_strings = ["f", "d", "c"]>(all) }"""
CLEAN = "fare (eur),deck,city\n1234.5,3,Köln\n,1000,NA\n-0.25,-7,Bonn\n"
EXPECTED = [[1234.5, 3, 1], [-1, 1000, 2], [-0.25, -7, 0]]


@pytest.fixture
def run(invoke):
    """Runs a model on a table, and gives its first output or the error."""

    def run(table, options="", graph=NAMED, status=0):
        onnx.save(onnx.parser.parse_model(HEAD + graph), "m.onnx")
        if isinstance(table, str):
            Path("t[1].csv").write_bytes(table.encode())
        path = table if isinstance(table, Path) else "t[1].csv"
        shown = invoke(f"run m.onnx {path} -o y.npz {options}", status=status)
        return shown if status else dict(np.load("y.npz"))["y"].tolist()

    return run


@pytest.mark.parametrize(
    "table",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("\n", "\r\n", 2),
        CLEAN.replace("NA\n", "NA\n   \n"),
        CLEAN.replace("Köln", "KO\u0308LN"),
        "CITY;Deck;Fare (EUR)\nKöln;3;1234,5\nNA;1000;NA\nBonn;-7;-0,25\n",
        "fare (eur);deck;city\n1.234,50;3;Köln\nn/a;1.000;NA\n-0,25;-7;Bonn",
        'fare (eur), deck, city\n"1,234.5", 3.0, Köln\nNaN,"1,000", NA\n\u22122.5E-1, -7, Bonn\n',
        "Trips,,,,\n,,,,\n,fare (eur),deck,note,city\n0,1234.5,3,x,Köln\n1,,1000,,NA\n"
        ',,,,\n2,-.25,-7,"a,b",Bonn\n',
    ],
)
def test_columns_go_by_name(run, table):
    assert run(table) == EXPECTED


def test_parquet(run):
    rows = "(3, 'Köln', 1234.5), (1000, 'NA', NULL), (-7, 'Bonn', -0.25)"
    duckdb.sql(f'FROM (VALUES {rows}) AS t(deck, City, "fare (eur)")').write_parquet("t.parquet")
    assert run(Path("t.parquet")) == EXPECTED


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CLEAN.replace("deck", "level"), 'no column "deck"; it has "fare (eur)", "level", "city"'),
        (
            CLEAN.replace("-0.25", "cheap"),
            '"cheap" in row 3 of column "fare (eur)" is not a number',
        ),
        (CLEAN.replace("1000", ""), 'row 2 of column "deck" is missing'),
        (CLEAN.replace("1000", "1.5"), "is not a value of int64"),
        (CLEAN.replace("1000", '"1,5"'), "also has decimal points"),
        ("fare (eur);deck;city\n1,234;3;Köln\n", "may have a decimal comma or thousands"),
        ("fare (eur),DECK,Deck,city\n1,2,3,x\n", '"deck" fits the columns "DECK", "Deck"'),
        (CLEAN.replace("1000,", "") + "1,2,x\n1,2\n", "differ in their number of columns"),
        ("fare (eur),deck,city\n", "no rows of data"),
    ],
)
def test_what_is_unclear_is_named(run, table, message):
    assert message in run(table, status=1)


@pytest.mark.parametrize("batch", ["N", 1])
def test_a_matrix_takes_the_columns_in_order(run, batch):
    graph = f"(float[{batch}, 2] x) => (float[{batch}, 2] y) {{ y = Neg(x) }}"
    for table in ("a,b\n1,2\n3.5,4\n", "1;2\n3,5;4\n", ",0,1\n0,1,2\n1,3.5,4\n"):
        assert run(table, graph=graph) == [[-1, -2], [-3.5, -4]]
    assert "may be a header or data" in run("0,1\n1,2\n", graph=graph, status=1)
    assert "number of columns" in run("a,b\n1\n1,2\n3,4\n5,6\n", graph=graph, status=1)
    table = "B,label,A\n2,x,1\n"
    assert run(table, "--columns a,b", graph) == [[-1, -2]]
    assert "takes 2 columns, but there are 3" in run(table, graph=graph, status=1)


def test_dicts_are_shown_and_saved_by_their_keys(run, invoke):
    run(CLEAN)
    (shown,) = invoke("run m.onnx t[1].csv --top 1 --json -o y.csv")["outputs"]
    assert [best["label"] for (best,) in shown["top"]] == ["f", "d", "c"]
    assert Path("y.csv").read_text().split()[:2] == ["y.f,y.d,y.c", "1234.5,3.0,1.0"]


def test_a_dict_is_given_as_json(run, invoke):
    graph = "(map(int64, float) x) => (float[1, N] y) { y = ai.onnx.ml.CastMap(x) }"
    assert "not a column or a matrix" in run(CLEAN, graph=graph, status=1)
    (shown,) = invoke("run m.onnx --json", 'x={"10": 1.5, "9": 2}')["outputs"]
    assert shown["first"] == [2, 1.5]
