"""Exported loops and branches, in a C program here and under QEMU."""

import re

import numpy as np
import pytest
from fuzzing import control
from session.test_interpreter import accumulate, call_once, initialiser, vector
from support.helpers import model, peer, shared_file
from support.tflite_helpers import Graph, T, assert_agree, const, content, micro, op

import lanewise as lw
from benchmarks import emulators, microcontrollers
from lanewise.export import export_model

CONSTANTS = control.CONSTANTS | {"two": 2, "ones": [1], "six": 6, "ten": 10, "endless": 2**63 - 1}
BOARDS = ["cortex-m0plus", "cortex-m4", "cortex-m55", "riscv32", "aarch64", "wasm32"]
EVERYWHERE = ["host", *(pytest.param(target, marks=pytest.mark.slow) for target in BOARDS)]


def run(source, calls, folder, target="host"):
    if lacking := emulators.missing(target):
        pytest.skip(f"needs {lacking}")
    calls = [[np.asarray(x) for x in call] for call in calls]
    float_abi = "hard" if target == "riscv32" else None  # there is no runtime for its soft floats
    return emulators.run(source, target, calls, folder, float_abi=float_abi)


def graph(text):
    return model(f"g {text}", 21, **CONSTANTS)


def answers(runs):
    assert [call.status for call in runs] == [0] * len(runs)
    return [[output.tolist() for output in call.outputs] for call in runs]


def message(folder, call):
    return re.findall(r'^    "(.*)", \\$', (folder / "net.h").read_text(), re.M)[call.status]


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_loop_swaps_values_and_stops_early(target, tmp_path):
    """Fibonacci numbers, and positions, until one passes a limit."""
    source = graph("""(int64 limit, int64[2] w) => (p, q, rows, turned, total) {
        go = Greater(limit, zero)  v = Neg(w)
        a, b, p, q, rows, places = Loop<body = b (int64 i, bool c, x, y, s, t)
            => (d, y2, z, t2, s2, row, place) {
            z = Add(x, y)  y2 = Identity(y)  d = Less(z, limit)  t2 = Identity(t)  s2 = Identity(s)
            row = Mul(w, z)  place = Unsqueeze(i, front)
        }>(ten, go, one, one, w, v)
        both = Concat<axis = 1>(rows, places)  turned = Transpose(both)
        total = ReduceSum<keepdims = 0>(rows) }""")
    limits, w = (0, 1, 3, 20, 1000, 4), np.array([1, 10])
    exported, runs = run(source, [[limit, w] for limit in limits], tmp_path, target)
    numbers = np.array([2, 3, 5, 8, 13, 21, 34, 55, 89, 144])
    for count, got in zip((0, 1, 2, 6, 10, 3), answers(runs), strict=True):
        rows, sign = numbers[:count, None] * w, (-1) ** count
        expected = sign * w, -sign * w, rows, np.c_[rows, :count].T, rows.sum()
        assert got == [x.tolist() for x in expected]
    assert [tensor.varies for tensor in exported.outputs] == [False, False, True, True, False]
    assert exported.outputs[3].shape == (3, 10)
    signature = "int64_t *output4, int64_t *output2_shape, int64_t *output3_shape);"
    assert signature in exported.header_path.read_text()


def test_rows_of_any_count_pass_through_branches_and_loops(tmp_path):
    source = graph("""(int64 n, bool c) => (y, rows) {
        rows = Loop<body = b (int64 i, bool a) => (d, row) {
            row = Add(i, one)  d = Less(row, n) }>(six, yes)
        picked = If(c) <then_branch = t () => (p) { p = Concat<axis = 0>(rows, rows) },
                        else_branch = e () => (q) { q = Neg(rows) }>
        y = Loop<body = b (int64 j, bool f, s) => (g, t) {
            g = Identity(f)  t = Add(s, picked) }>(n, "", picked) }""")
    calls = [(n, c) for n in (4, 1, 9, 2, 0) for c in (True, False)]
    for (n, c), got in zip(calls, answers(run(source, calls, tmp_path)[1]), strict=True):
        rows = np.arange(np.clip(n, 1, 6)) + 1
        assert got == [((n + 1) * (np.r_[rows, rows] if c else -rows)).tolist(), rows.tolist()]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dtype"), [("float", "f4"), ("float16", "f2")])
def test_a_scan_of_convolutions_agrees_with_onnxruntime(kind, dtype, tmp_path, rng):
    text = f"""g ({kind}[1, 4, 5, 5] first, {kind}[1, 4, 3, 5, 5] x) => (last, all) {{
        last, all = Scan<num_scan_inputs = 1, scan_input_axes = [2], scan_output_axes = [1],
            scan_input_directions = [1], body = b (h, e) => (next, row) {{
            c = Conv<pads = [1, 1, 1, 1]>(h, w)  s = Add(c, e)  next = Tanh(s)  row = Neg(next)
        }}>(first, x) }}"""
    shapes = (4, 4, 3, 3), (1, 4, 5, 5), (1, 4, 3, 5, 5)
    w, first, x = (rng.normal(0, 0.3, s).astype(dtype) for s in shapes)
    source = model(text, 21, w=w)
    (call,) = run(source, [[first, x]], tmp_path)[1]
    expected = peer(source).run(None, {"first": first, "x": x})
    for got, theirs in zip(call.outputs, expected, strict=True):
        np.testing.assert_allclose(got, theirs, atol=8 * np.finfo(x.dtype).eps, strict=True)


def test_branches_of_different_shapes_and_a_pair_that_cannot_run(tmp_path):
    source = graph("""(bool c, bool d, int64[3] x) => (y) {
        a = If(c) <then_branch = t () => (p) { p = Neg(x) },
                   else_branch = e () => (q) { q = Concat<axis = 0>(x, five) }>
        b = If(d) <then_branch = t () => (r) { r = Mul(x, ten) },
                   else_branch = e () => (s) { s = Concat<axis = 0>(nine, x) }>
        [join] y = Add(a, b) }""")
    x = [1, 2, 3]
    *good, bad = run(source, [[True, True, x], [False, False, x], [True, False, x]], tmp_path)[1]
    assert answers(good) == [[[9, 18, 27]], [[10, 3, 5, 8]]]
    assert re.search("join.*do not broadcast", message(tmp_path, bad))


@pytest.mark.slow
def test_a_tensor_may_grow_for_a_fixed_number_of_trips(tmp_path):
    source = graph("""(int64[1] x) => (y) {
        y = Loop<body = b (int64 i, bool c, p) => (d, q) {
            d = Identity(c)  s = ReduceSum(p)  q = Concat<axis = 0>(p, s) }>(three, "", x) }""")
    exported, runs = run(source, [[[3]]], tmp_path)
    assert answers(runs) == [[[3, 3, 6, 12]]]
    assert not exported.outputs[0].varies


@pytest.mark.slow
def test_a_loop_scatters_in_place_and_appends_in_place(tmp_path):
    text = """(int64[1000] x, int64 n) => (y, rows) {
        y = Loop<body = b (int64 i, bool c, p) => (d, q) {
            d = Identity(c)  at = Unsqueeze(i, front)  q = ScatterElements(p, at, at) }>(n, "", x)
        rows = Loop<body = b (int64 j, bool e) => (f, row) {
            f = Identity(e)  row = Add(y, j) }>(three, "") }"""
    x = np.arange(1000)[::-1]
    exported, runs = run(graph(text), [[x, 4], [x, 0], [x, 1001]], tmp_path)
    for y, got in zip((np.r_[:4, x[4:]], x), answers(runs[:2]), strict=True):
        assert got == [y.tolist(), (y + np.c_[:3]).tolist()]
    assert runs[2].status
    assert exported.arena_bytes < 4.1 * x.nbytes  # y and its three rows
    alone = export_model(graph(text.replace("(y, rows)", "(y)")), tmp_path)
    assert alone.arena_bytes < 1.1 * x.nbytes


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_position_from_data_is_checked(target, tmp_path):
    source = graph("""(int64[5, 2] x, int64[1] i) => (y) {
        j = Add(i, two)  [window] y = Slice(x, i, j) }""")
    x, places = np.arange(10).reshape(5, 2), (0, 3, -3, -5, 4, -2, -6, 2**32, 2**63 - 1)
    runs = run(source, [[x, [i]] for i in places], tmp_path, target)[1]
    assert answers(runs[:4]) == [[x[i : i + 2].tolist()] for i in places[:4]]
    assert all("window" in message(tmp_path, call) for call in runs[4:])


def test_a_loop_reads_at_positions_that_it_computes(tmp_path):
    positions = {
        "@ = Identity(k)": lambda k, _: k,
        "@ = Sub(five, k)": lambda k, _: 5 - k,
        "@ = Mod(k, three)": lambda k, _: k % 3,
        "@ = Min(k, three)": lambda k, _: min(k, 3),
        "@c = Less(k, three)  @ = Where(@c, k, ones)": lambda k, _: k if k < 3 else 1,
        "@c = Equal(k, zero)  @ = Where(@c, five, k)": lambda k, _: k or 5,
        "@b = Sub(k, three)  @ = Abs(@b)": lambda k, _: abs(k - 3),
        "@ = Sub(k, seven)": lambda k, _: k - 7,
        "@ = ArgMax(x)": lambda *_: 7,
        "@s = ReduceSum(p)  @ = Mod(@s, five)": lambda _, total: total % 5,
    }
    nodes = (
        f"{text}  @e = Add(@, one)  @v = Slice(x, @, @e)".replace("@", f"at{n}")
        for n, text in enumerate(positions)
    )
    source = graph(f"""(int64[8] x) => (rows) {{
        last, rows = Loop<body = b (int64 i, bool c, p) => (d, q, row) {{
            d = Identity(c)  k = Unsqueeze(i, front)  {" ".join(nodes)}
            q = Concat<axis = 0>({", ".join(f"at{n}v" for n in range(len(positions)))})
            row = Identity(q) }}>(six, yes, front) }}""")
    x, rows = np.arange(8) ** 2, [[0]]
    for k in range(6):
        rows.append([x[at(k, sum(rows[-1]))] for at in positions.values()])
    assert answers(run(source, [[x]], tmp_path)[1]) == [[rows[1:]]]


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_run_that_fails_inside_a_loop_leaves_the_variables(target, tmp_path):
    """WHILE adds a table's rows to a variable, two apart, and an even start never meets its end."""

    def carried():
        return [T("int32", ()), vector()]

    inputs, outputs, seen, going = carried(), carried(), carried(), T("bool", ())
    loop = op("WHILE", inputs, outputs, "While", cond_subgraph_index=2, body_subgraph_index=3)
    condition = Graph([op("NOT_EQUAL", [seen[0], const(3)], going)], seen, [going])
    (position, old), following, table = carried(), T("int32", ()), np.arange(9).reshape(3, 3)
    steps, total = accumulate(row := vector())
    pick = op("GATHER", [const(table, "float32"), position], row, "Gather")
    step = op("ADD", [position, const(2)], following, "Add")
    body = Graph([pick, *steps, step], [position, old], [following, total])
    main = Graph([call_once(1), loop], inputs, outputs[1:])
    calls = [[np.int32(first), np.zeros(3, "f")] for first in (1, 0, 3, 1)]
    runs = run(content(main, initialiser(), condition, body), calls, tmp_path, target)[1]
    assert "GATHER" in message(tmp_path, runs.pop(1))
    assert answers(runs) == [[[4, 6, 8]], [[0, 0, 0]], [[7, 10, 13]]]


def _loop(trips, body, after="y = Identity(rows)"):
    return f"""(int64[2] x, int64 n, bool go) => (y) {{
        [again] last, rows = Loop<body = b (int64 i, bool c, grown) => (d, next, row) {{
            s = ReduceSum<keepdims = 0>(grown)  d = Less(s, ten)  {body} }}>({trips}, go, x)
        {after} }}"""


_STEP = "next = Add(grown, i)  row = Identity(s)"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (_loop("n", _STEP), 'Loop node "again".*no constant trip count'),
        (_loop('""', _STEP), 'Loop node "again".*no constant trip count'),
        (_loop("endless", _STEP), 'Loop node "again".*2 GiB'),
        (_loop("ten", _STEP, "[cut] y = Slice(rows, front, five)"), '"cut".*how many rows'),
        (_loop("ten", _STEP, "[sum] y = Add(rows, x)"), '"sum".*how many rows'),
        (
            _loop("n", "next = Concat<axis = 0>(grown, five) row = Neg(s)", "y = Neg(last)"),
            r'Loop node "again": "grown" keeps changing shape, from \[2\] to \[66\]',
        ),
        (
            _loop("ten", "next = Concat<axis = 0>(grown, five)  row = Neg(grown)"),
            r'"again": a scan output is both int64\[10, 2\] and int64\[10, 3\]',
        ),
        (
            _loop("ten", "next = Neg(grown)  [count] r = Range(zero, i, one)  row = ReduceSum(r)"),
            'Range node "count".*in advance',
        ),
        ("(int64[9] x, int64[1] a, int64[1] b) => (y) { y = Slice(x, a, b) }", "in advance"),
        ("(int64[9] x, int64[1] b) => (y) { y = Slice(x, five, b) }", "in advance"),
        ("(int64[9] x, int64[1] a) => (y) { y = Slice(x, a, nine) }", "in advance"),
        (
            """(bool c, int64[2] x) => (y) { y = If(c) <then_branch = t () => (p) { p = Neg(x) },
                else_branch = e () => (q) { q = Unsqueeze(x, front) }> }""",
            'output "y".*one type and rank',
        ),
        (
            """(int64[2] x, int64 n) => (y) { empty = SequenceEmpty<dtype = 7>()
                [again] all = Loop<body = b (int64 i, bool c, p) => (d, q) {
                    d = Identity(c)  q = SequenceInsert(p, x) }>(n, "", empty)
                y = SequenceLength(all) }""",
            '"again".*sequence',
        ),
    ],
)
def test_what_has_no_bound_is_refused_by_name(text, words, tmp_path):
    with pytest.raises((lw.UnsupportedError, lw.LimitError), match=words):
        export_model(graph(text), tmp_path)


class _BoundedNests(control._Generator):
    """Without sequences, and with sizes that do not come from data."""

    leaves = (
        *(control.LEAVES[n] for n in (0, 1, 1, 9)),
        ("{y} = Slice({a}, ones, nine)", lambda a, b: a[1:9]),
        (
            "{y}s = ReduceSum({b}) {y}k = Mod({y}s, three) {y}e = Add({y}k, two) "
            "{y}c = Concat<axis=0>(five, w, {y}k) {y} = Slice({y}c, {y}k, {y}e)",
            lambda a, b, w: np.r_[5, w, b.sum() % 3][b.sum() % 3 :][:2],
        ),
        (
            "{y}s = ReduceSum({b}) {y}v = Mod({y}s, seven) {y}c = Concat<axis=0>({a}, w) "
            "{y}d = Slice({y}c, front, threes) {y} = ScatterElements({y}d, ones, {y}v)",
            lambda a, b, w: np.where([0, 1, 0], b.sum() % 7, np.r_[a, w][:3]),
        ),
    )

    _next_picks = ()

    def pick(self, visible):
        return self._next_picks.pop() if self._next_picks else super().pick(visible)

    def leaf(self, visible, _):
        (text, function), y = self.random.choice(self.leaves), self.name()
        names = [self.pick(visible), self.pick(visible), "w"][: function.__code__.co_argcount]
        text = text.format(y=y, a=names[0], b=names[1])
        return text, [y], lambda v: v.update({y: function(*(v[name] for name in names))})

    def sequence(self, visible, depth):
        """A loop whose trip count is data, and which therefore has no rows."""
        text, (*carried, _), action = super().loop(visible, depth)
        return text, carried, action

    def loop(self, visible, depth):
        """Its trip count comes from the shape of `w`. What follows sees the sum of its rows."""
        trips = self.name()
        self._next_picks = [trips]
        text, (*carried, rows), action = super().loop(visible, depth)
        y = self.name()
        text = f"{trips}z = Shape(w) {trips} = Sub({trips}z, one) {text} {y} = ReduceSum({rows})"

        def act(v):
            v[trips] = np.array([2])
            action(v)
            v[y] = v[rows].sum(keepdims=True)

        return text, [y, *carried], act


def _nest(seed):
    """A model, its calls, and their answers."""
    text, visible, action = _BoundedNests(seed).nodes(["x", "w"], 2, 3)
    text = f"g (int64[3] x, int64[3] w) => ({', '.join(visible[2:])}) {{ {text} }}"
    calls, expected = np.random.default_rng(seed).integers(0, 7, (12, 2, 3)), []
    for x, w in calls:
        action(values := {"x": x, "w": w})
        expected.append([values[name].tolist() for name in visible[2:]])
    return model(text, 21, **CONSTANTS, threes=[3]), calls, expected


@pytest.mark.parametrize(
    ("seed", "target"),
    [
        (8, "host"),
        *(pytest.param(seed, "host", marks=pytest.mark.slow) for seed in range(9, 27)),
        *(pytest.param(30 + n, t, marks=pytest.mark.slow) for n, t in enumerate(BOARDS)),
    ],
)
def test_random_nests_are_exact(seed, target, tmp_path):
    source, calls, expected = _nest(seed)
    assert answers(run(source, calls, tmp_path, target)[1]) == expected


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "cortex-m4", "cortex-m55"])
@pytest.mark.parametrize("name", ["gru_f32", "bilstm_f32"])
def test_recurrent_keras_models_equal_tflite_micro(name, target, tmp_path, rng):
    source = shared_file(f"converted/{name}.tflite").read_bytes()
    calls, theirs = [[x] for x in rng.normal(0, 1, (3, 1, 40, 16)).astype("f")], micro(source)
    exported, runs = run(source, calls, tmp_path, target)
    for call, inputs in zip(runs, calls, strict=True):
        assert call.status == 0
        assert_agree(call.outputs, theirs(inputs))
    assert exported.arena_bytes < microcontrollers.micro_arena_bytes(source)
    if target != "host":
        assert exported.stack_bytes * 0.8 <= runs[0].stack_bytes <= exported.stack_bytes + 16
