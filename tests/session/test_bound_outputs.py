"""Outputs in the caller's buffers, and caches that are updated in place."""

import copy
import threading

import numpy as np
import pytest
from fuzzing import control
from support.helpers import model, peer, session
from support.single_node import normal, one_node, pick
from support.tflite_helpers import Graph, T, const, content, litert, op

import lanewise as lw
from lanewise.profiling.recorder import recording


def run_bound(runtime, feeds, buffers, options=None):
    binding = runtime.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for name, array in buffers.items():
        if array is None:
            binding.bind_output(name)
        else:
            binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    runtime.run_with_iobinding(binding, options)
    return binding.copy_outputs_to_cpu()


def bytes_moved(runtime, call):
    settings = (
        runtime._settings if isinstance(runtime, lw.Interpreter) else runtime._loaded.settings
    )
    with recording(settings) as events:
        call()
    return sum(event.bytes_moved for event in events)


def random_scatter(rng):
    """An operator, its inputs, its attributes, and indices that it refuses."""
    shape, dtype = tuple(rng.integers(2, 7, 3)), pick(rng, np.float32, np.int8, np.int64)
    axis, kind = int(rng.integers(1, 3)), pick(rng, "TensorScatter", "ScatterND", "ScatterElements")
    how = {"reduction": pick(rng, "none", "add")}
    if kind == "TensorScatter":
        how, changed = {"axis": axis, "mode": pick(rng, "linear", "circular")}, list(shape)
        changed[axis] = rng.integers(1, shape[axis] + 1)
        spare = 9 if how["mode"] == "circular" else shape[axis] - changed[axis]
        indices = rng.integers(0, spare + 1, shape[0])
    elif kind == "ScatterND":
        depth = rng.integers(1, 4)
        indices, changed = rng.integers(0, shape[:depth], (5, depth)), (5, *shape[depth:])
    else:
        indices, changed = rng.integers(-shape[axis], shape[axis], (2, 2, 2)), (2, 2, 2)
        how["axis"] = axis
    data, updates = (rng.integers(-2, 3, s).astype(dtype) for s in (shape, changed))
    data[0] = 0  # zeros are saved in a way of their own
    inputs = [data, updates, indices] if kind == "TensorScatter" else [data, indices, updates]
    return kind, inputs, how


@pytest.mark.parametrize("seed", range(12))
def test_a_scatter_in_place_agrees_with_onnxruntime_or_is_undone(seed):
    kind, inputs, how = random_scatter(np.random.default_rng(seed))
    graph, feeds = one_node(kind, inputs, opset=24, attributes=how)
    (wanted,), runtime, cache = peer(graph).run(None, feeds), lw.InferenceSession(graph), inputs[0]
    before = cache.copy()
    np.testing.assert_array_equal(runtime.run(None, feeds)[0], wanted)
    # The second buffer is found to be wrong only after the cache has been written.
    with pytest.raises(lw.InvalidInputError, match="but its buffer is"):
        run_bound(runtime, feeds, {"y0": cache, "x2": np.zeros(99, np.float16)})
    np.testing.assert_array_equal(cache, before)
    run_bound(runtime, feeds, {"y0": cache})
    np.testing.assert_array_equal(cache, wanted)


LAYERS = """
    k2 = TensorScatter<axis=1>(k, new, at)
    seen = Gather<axis=1>(k2, at)
    more = Add(seen, new)
    v2 = TensorScatter<axis=1>(v, more, at)
    y = Gather<axis=1>(v2, row)"""
PORTS = """(float[1, N, 4] k, float[1, N, 4] v, float[1, 1, 4] new, int64[1] at, int64[1] row,
    bool go) => (float[1, N, 4] k9, float[1, N, 4] v9, float[1, 1, 4] y9)"""
ARM = f"a () => (float[1, N, 4] k2, float[1, N, 4] v2, float[1, 1, 4] y) {{ {LAYERS} }}"
IDLE = """b () => (float[1, N, 4] k3, float[1, N, 4] v3, float[1, 1, 4] y3) {
    k3 = Identity(k) v3 = Identity(v) y3 = Neg(new) }"""
DECODERS = {
    "one block": f"{LAYERS} k9 = Identity(k2) v9 = Identity(v2) y9 = Identity(y)",
    "in an If": f"k9, v9, y9 = If(go) <then_branch = {ARM}, else_branch = {IDLE}>",
    "before an If": f"""{LAYERS.replace("y = Gather<axis=1>(v2, row)", "")}
        y9 = If(go) <then_branch = a () => (float[1, 1, 4] y) {{ y = Gather<axis=1>(v2, row) }},
                     else_branch = b () => (float[1, 1, 4] z) {{ z = Neg(new) }}>
        k9 = Identity(k2) v9 = Identity(v2)""",
}


@pytest.mark.parametrize("form", DECODERS)
def test_a_step_costs_its_new_rows_and_a_late_refusal_changes_nothing(form, rng):
    runtime = session(f"g {PORTS} {{ {DECODERS[form]} }}", 24)
    k, v = normal(rng, 1, 4096, 4), np.zeros((1, 4096, 4), np.float32)
    wanted_k, wanted_v, buffers = k.copy(), v.copy(), {"k9": k, "v9": v, "y9": None}
    for at in rng.integers(0, 4096, (6, 1)):
        feeds = {"k": k, "v": v, "new": normal(rng, 1, 1, 4), "at": at, "row": at}
        feeds["go"] = np.array(True)
        for wrong in ({"row": at + 4096}, {"at": at + 4096}):
            with pytest.raises(lw.InvalidInputError, match="index"):
                run_bound(runtime, feeds | wrong, buffers)
        unbound = runtime.run(None, feeds)
        assert (k == wanted_k).all() and (v == wanted_v).all()
        wanted_k[:, at], wanted_v[:, at] = feeds["new"], 2 * feeds["new"]
        assert bytes_moved(runtime, lambda: run_bound(runtime, feeds, buffers)) < k.nbytes / 20
        for got in (unbound, run_bound(runtime, feeds, buffers), (k, v, 2 * feeds["new"])):
            for array, wanted in zip(got, (wanted_k, wanted_v, wanted_v[:, at]), strict=True):
                np.testing.assert_array_equal(array, wanted)


COUNTING = """g (float[N] x, int64 trips) => (float[N] y) {
    y = Loop(trips, , x) <body = b (int64 i, bool c, float[N] s) => (bool d, float[N] t) {
        d = Identity(c)  size = Shape(s)  at = Mod(i, size)
        t = ScatterElements<reduction="add">(s, at, one) }> }"""


@pytest.mark.parametrize("trips", [0, 3, 5000])
def test_a_loop_updates_a_buffer_however_long_it_runs(trips):
    runtime, x = session(COUNTING, one=np.float32([1])), np.ones(100, np.float32)
    run_bound(runtime, {"x": x, "trips": np.array(trips)}, {"y": x})
    np.testing.assert_array_equal(x, 1 + np.bincount(np.arange(trips) % 100, minlength=100))


def test_a_run_that_is_stopped_leaves_its_cache():
    runtime, x = session(COUNTING, one=np.float32([1])), np.ones(1000, np.float32)
    runtime.run(None, {"x": x, "trips": np.array(3)})
    options = lw.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(lw.LanewiseError, match="terminate"):
        run_bound(runtime, {"x": x, "trips": np.array(1 << 60)}, {"y": x}, options)
    assert (x == 1).all()


MIXED = """g (float[N] a, float[N] b, int64[M] i) => (float[N] p, float[N] q, float[N] r) {
    u = Gather(b, i)  p = ScatterElements(a, i, u)  w = Gather(a, i)
    q = ScatterElements<reduction="add">(b, i, w)  r = Sub(a, q) }"""


def test_any_binding_of_whole_buffers_gives_the_unbound_answer(rng):
    """Inputs may be one array, and outputs may be bound to any input, or to strided memory."""
    graph = model(MIXED)
    runtime, reference = lw.InferenceSession(graph), peer(graph)
    for _ in range(200):
        arrays = [*normal(rng, 4, 9), normal(rng, 18)[::2], normal(rng, 9).astype(">f4")]
        feeds = {name: pick(rng, *arrays) for name in "ab"} | {"i": rng.permutation(9)[:4]}
        plain = {name: x.astype(x.dtype.name, order="C") for name, x in feeds.items()}
        binding, chosen = runtime.io_binding(), rng.permutation(len(arrays))
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        wanted = [array.copy() for array in arrays]
        names = [str(name) for name in rng.permutation([*"pqr"])[: pick(rng, 1, 2, 3)]]
        for name, result, n in zip(names, reference.run(names, plain), chosen, strict=False):
            binding.bind_ortvalue_output(name, lw.OrtValue.ortvalue_from_numpy(arrays[n]))
            wanted[n] = result
        runtime.run_with_iobinding(binding)
        np.testing.assert_array_equal(arrays, wanted)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_cache_may_grow_in_its_own_buffer(axis, rng):
    runtime = session(
        f"g (float[A, B] x, float[C, D] n) => (float[E, F] y) {{ y = Concat<axis={axis}>(x, n) }}"
    )
    memory, new = normal(rng, 32), normal(rng, 4, 4)
    wanted = np.concatenate([past := memory[:16].reshape(4, 4), new], axis)
    run_bound(runtime, {"x": past, "n": new}, {"y": memory.reshape(wanted.shape)})
    np.testing.assert_array_equal(memory, wanted.ravel())


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        ({"p": 1}, 'output "p" overlaps that of input "a"'),
        ({"p": 0, "q": 0}, 'output "p" overlaps that of output "q"'),
        ({"p": 0, "q": 30, "r": 38}, 'output "q" overlaps that of output "r"'),
    ],
)
def test_other_overlaps_are_refused_and_change_nothing(starts, message, rng):
    memory, runtime = normal(rng, 50), session(MIXED)
    before, feeds = memory.copy(), {"a": memory[:9], "b": memory[10:19], "i": np.int64([1, 2])}
    with pytest.raises(lw.InvalidInputError, match=message):
        run_bound(runtime, feeds, {name: memory[n : n + 9] for name, n in starts.items()})
    np.testing.assert_array_equal(memory, before)


def test_interleaved_buffers_do_not_overlap(rng):
    pairs, runtime = normal(rng, 9, 2), session("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    x, y = (lw.OrtValueVector([lw.OrtValue.ortvalue_from_numpy(column)]) for column in pairs.T)
    runtime.run_with_ortvaluevector(None, ["x"], x, ["y"], y, [])
    np.testing.assert_array_equal(pairs[:, 1], -pairs[:, 0])


def test_a_journal_counts_as_memory(rng):
    text = """g (float[N] x, int64[M] i, float[M] u) => (float[N] y) {
        y = ScatterElements(x, i, u) }"""
    runtime = lw.InferenceSession(model(text), lw.SessionOptions(memory_limit=50_000))
    x, i = np.ones(100, np.float32), rng.integers(0, 100, 10_000)
    with pytest.raises(lw.LimitError):
        run_bound(runtime, {"x": x, "i": i, "u": normal(rng, 10_000)}, {"y": x})
    assert (x == 1).all()


CACHE = 2, 512, 16


def updating(cache):
    """Two updates in a row, a look at the cache before them, and one that may be refused."""
    new, at, row = T("float32", (1, 2, 16)), T("int32", (3,)), T("int32", (1,))
    half, present, moved = cache.like(), cache.like(), at.like()
    old, seen = (T("float32", (2, 1, 16)) for _ in range(2))
    steps = [
        op("GATHER", [cache, row], old, "Gather", axis=1),
        op("DYNAMIC_UPDATE_SLICE", [cache, new, at], half),
        op("ADD", [at, const([1, 1, 0])], moved, "Add"),
        op("DYNAMIC_UPDATE_SLICE", [half, new, moved], present),
        op("GATHER", [present, row], seen, "Gather", axis=1),
    ]
    return steps, [new, at, row], present, seen


def with_a_variable():
    resource, cache = T("resource", ()), T("float32", CACHE)
    find = op("VAR_HANDLE", [], resource, "VarHandle", container="", shared_name="cache")
    steps, inputs, present, seen = updating(cache)
    read, write = (
        op("READ_VARIABLE", [resource], cache),
        op("ASSIGN_VARIABLE", [resource, present], []),
    )
    once = op("CALL_ONCE", [], [], "CallOnce", init_subgraph_index=1)
    first = op("ASSIGN_VARIABLE", [resource, const(np.ones(CACHE), "float32")], [])
    return content(
        Graph([once, find, read, *steps, write], inputs, [seen]), Graph([find, first], [], [])
    )


def step_inputs(rng):
    at = rng.integers(0, 4)
    return [normal(rng, 1, 2, 16), np.int32([0, pick(rng, at, 600), 0]), np.int32([at + 1])]


def test_a_variable_is_updated_in_place_and_inner_tensors_see_it_as_it_was(rng):
    graph = with_a_variable()
    interpreter, reference = lw.Interpreter(model_content=graph), litert(graph)
    runner, cache = interpreter.get_signature_runner(), np.ones(CACHE, np.float32)
    old, seen = (interpreter._get_ops_details()[n]["outputs"][0] for n in (3, 7))
    for count in range(8):
        new, at, row = values = step_inputs(rng)
        with pytest.raises(lw.InvalidInputError, match="index"):
            runner(i0=new + 1, i1=at, i2=row + 512)
        moved = bytes_moved(interpreter, lambda: runner(i0=new, i1=at, i2=row))
        assert moved < cache.nbytes / 20 or not count
        np.testing.assert_array_equal(interpreter.get_tensor(seen), reference(values)[0])
        if count % 2:
            np.testing.assert_array_equal(interpreter.get_tensor(old), cache[:, row])
        for layer in range(2):
            cache[layer, min(at[1] + layer, 510) :][:2] = new[0]


def test_a_copied_session_has_variables_of_its_own(rng):
    graph = with_a_variable()
    runtime, reference = lw.InferenceSession(graph), litert(graph)
    feeds = [dict(zip(["t0", "t1", "t2"], step_inputs(rng), strict=True)) for _ in range(9)]
    runtime.run(None, feeds[0])
    reference([*feeds[0].values()])
    first, second = copy.copy(runtime), copy.deepcopy(runtime)
    for each in feeds:
        runtime.run(None, each)
    for each in feeds[::-1]:
        (got,) = run_bound(first, each, {first.get_outputs()[0].name: normal(rng, 2, 1, 16)})
        (wanted,) = reference([*each.values()])
        np.testing.assert_array_equal(got, wanted)
        np.testing.assert_array_equal(second.run(None, each)[0], wanted)


def test_a_signature_updates_the_cache_that_it_is_given(rng):
    steps, inputs, present, seen = updating(given := T("float32", CACHE))
    graph = content(Graph(steps, [*inputs, given], [seen, present]))
    interpreter, reference = lw.Interpreter(model_content=graph), litert(graph)
    runner, cache, results = interpreter.get_signature_runner(), normal(rng, *CACHE), {}
    for _ in range(4):
        feeds = dict(zip(["i0", "i1", "i2", "i3"], [*step_inputs(rng), cache], strict=True))
        with pytest.raises(lw.InvalidInputError, match="index"):
            runner.run_into({"o1": cache}, **feeds | {"i0": -feeds["i0"], "i2": np.int32([512])})
        with pytest.raises(lw.InvalidInputError, match='output "o0" overlaps that of input "i3"'):
            runner.run_into({"o0": cache.ravel()[1:33].reshape(2, 1, 16)}, **feeds)
        wanted = reference([*feeds.values()])
        np.testing.assert_array_equal(runner(**feeds)["o1"], wanted[1])
        moved = bytes_moved(
            interpreter, lambda: results.update(runner.run_into({"o1": cache}, **feeds))
        )
        assert results["o1"] is cache and moved < cache.nbytes / 20
        np.testing.assert_array_equal(results["o0"], wanted[0])
        np.testing.assert_array_equal(cache, wanted[1])


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_a_cache_is_updated_in_place_as_torch_spells_it(name, dtype, rng):
    runtime = session(f"""g ({name}[1, 2, N, 8] past, {name}[1, 2, 1, 8] x, int64[1, 1] at)
        => ({name}[1, 2, N, 8] present) {{
        new = Mul(x, x)
        rows = Transpose<perm=[2, 1, 0, 3]>(past)  row = Transpose<perm=[2, 1, 0, 3]>(new)
        changed = ScatterND(rows, at, row)  present = Transpose<perm=[2, 1, 0, 3]>(changed) }}""")
    cache, x = normal(rng, 1, 2, 999, 8).astype(dtype), normal(rng, 1, 2, 1, 8).astype(dtype)
    wanted, feeds = cache.copy(), {"past": cache, "x": x, "at": np.int64([[7]])}
    wanted[:, :, 7:8] = x * x
    assert bytes_moved(runtime, lambda: run_bound(runtime, feeds, {"present": cache})) < 999
    np.testing.assert_array_equal(cache, wanted)


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 60))]
)
def test_random_loops_and_branches_write_over_their_inputs(seed):
    (graph, names, action), rng = control.generate(seed), np.random.default_rng(seed)
    runtime = lw.InferenceSession(graph)
    for length in (4, 3, 5):
        given = {"x": rng.integers(0, 7, length), "w": rng.integers(0, 7, 3)}
        action(values := dict(given))
        homes = rng.integers(0, 7, (3, max(8, *(values[name].size for name in names))))
        feeds = {
            name: home[: x.size] for (name, x), home in zip(given.items(), homes, strict=False)
        }
        for name, x in given.items():
            feeds[name][:] = x
        places = zip(names, rng.permutation(3), strict=False)
        buffers = {name: homes[n, : values[name].size] for name, n in places}
        with pytest.raises(lw.InvalidInputError, match="but its buffer is"):
            run_bound(runtime, feeds, buffers | {names[-1]: np.zeros(1, np.float16)})
        np.testing.assert_equal(feeds, given)
        run_bound(runtime, feeds, buffers)
        np.testing.assert_equal(buffers, {name: values[name] for name in names})


def test_an_interpreter_reuses_its_outputs_until_one_is_seen_without_a_copy():
    x, y, found = T("float32", (6,)), T("float32", (6,)), T("int64", (0, 1))
    nodes = [op("NEG", [x], [y]), op("WHERE", [x], [found])]
    interpreter = lw.Interpreter(model_content=content(Graph(nodes, [x], [y, found, x])))
    (given,), outputs = interpreter.get_input_details(), interpreter.get_output_details()
    negated, positions, same = (each["index"] for each in outputs)
    kept = []
    for count in (3, 3, 5, 3, 0, 2, 3):
        value = np.float32(np.arange(6) < count)
        interpreter.set_tensor(given["index"], value)
        interpreter.invoke()
        y = interpreter.tensor(negated)() if count < 3 else interpreter.get_tensor(negated)
        kept.append((y, -value))
        assert interpreter.get_tensor(positions).ravel().tolist() == [*range(count)]
        np.testing.assert_array_equal(interpreter.get_tensor(same), value)
    np.testing.assert_array_equal(*zip(*kept, strict=True))
