"""LiteRT's interface, state, control flow, and files that are damaged or unsupported."""

import contextlib
import inspect
import pickle

import numpy as np
import pytest
from support.tflite_extras import sparse
from support.tflite_helpers import (
    Graph,
    T,
    caller,
    compare,
    const,
    content,
    graph,
    op,
    ours,
    packed,
    record,
    tables,
)

import lanewise as lw
from lanewise.runtime import runner

WEIGHTS = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)


def dense():
    """y = relu(x @ WEIGHTS.T), for any batch. Its tensors are x, the weights, the product and y."""
    x, hidden, y = (T("float32", (1, n), fields={"shape_signature": [-1, n]}) for n in (4, 3, 3))
    product = op("FULLY_CONNECTED", [x, const(WEIGHTS, "float32")], hidden, "FullyConnected")
    return graph(product, op("RELU", [hidden], y))


def relu_dense(x):
    return np.maximum(x @ WEIGHTS.T, 0)


@pytest.fixture
def interpreter():
    return lw.Interpreter(model_content=content(dense()))


def test_details_are_litert_s():
    peer = pytest.importorskip("ai_edge_litert.interpreter")
    x, y = T("int8", (1, 4), 0.5, -3, fields={"shape_signature": [-1, 4]}), T("int8", (1, 3), 2.0)
    w = const(WEIGHTS, "int8", [0.5, 0.25, 1.0])
    model = content(graph(op("FULLY_CONNECTED", [x, w, None], y, "FullyConnected")))
    mine, theirs = lw.Interpreter(model_content=model), peer.Interpreter(model_content=model)
    for method in ("input_details", "output_details", "tensor_details", "signature_list"):
        np.testing.assert_equal(*(getattr(side, f"get_{method}")() for side in (mine, theirs)))


def test_arguments_and_private_details_are_litert_s():
    peer = pytest.importorskip("ai_edge_litert.interpreter")
    own, wanted = (
        list(inspect.signature(kind).parameters) for kind in (lw.Interpreter, peer.Interpreter)
    )
    assert own[: len(wanted)] == wanted
    public = {name for name in dir(peer.Interpreter) if not name.startswith("_")}
    w = sparse(np.eye(4, dtype=np.float32), [0, 1], [], [], [1])
    x, z = T("float32", (1, 4)), T("complex64", (1, 3))
    steps = (
        op("FULLY_CONNECTED", [x, w], y := x.like(), "FullyConnected"),
        op("RFFT2D", [y, const([1, 4])], z),
    )
    arguments = None, content(graph(*steps)), None, 1
    mine, theirs = lw.Interpreter(*arguments), peer.Interpreter(*arguments)
    assert public <= set(dir(mine))
    for method in ("_get_ops_details", "_get_full_signature_list", "get_tensor_details"):
        np.testing.assert_equal(*(getattr(side, method)() for side in (mine, theirs)))
    np.testing.assert_equal(*(side._get_tensor_details(1, 0) for side in (mine, theirs)))
    np.testing.assert_equal(*(side._get_op_details(1) for side in (mine, theirs)))


def test_threads_in_the_place_of_delegates_are_explained():
    with pytest.raises(lw.InvalidInputError, match="num_threads by name"):
        lw.Interpreter(None, content(dense()), 2)


def test_the_memory_limit_covers_inputs_and_runs():
    x, y = T("float32", (1,)), T("float32", (1 << 20,))
    model = content(graph(op("TILE", [x, const([1 << 20])], y)))
    interpreter = lw.Interpreter(model_content=model, memory_limit=1 << 20)
    with pytest.raises(lw.LimitError):
        interpreter.invoke()
    with pytest.raises(lw.LimitError):
        interpreter.resize_tensor_input(0, [1 << 19])
    lw.Interpreter(model_content=model, memory_limit=1 << 24).invoke()


def test_tensors_are_copied_in_and_out(interpreter):
    x = np.float32([[1, -2, 3, 4]])
    interpreter.set_tensor(0, x)
    expected, x[:] = relu_dense(x), 0
    np.testing.assert_array_equal(interpreter.get_tensor(3), np.zeros((1, 3)))
    interpreter.invoke()
    interpreter.get_tensor(3).fill(-1)
    kept = interpreter.get_tensor(3)
    interpreter.set_tensor(0, x)
    interpreter.invoke()
    np.testing.assert_array_equal(kept, expected)


@pytest.mark.parametrize("threads", [1, 2])
def test_large_tensors_are_copied_too(threads, rng):
    interpreter = lw.Interpreter(model_content=content(dense()), num_threads=threads)
    x = rng.integers(-9, 9, (90_001, 4)).astype(np.float32)
    interpreter.resize_tensor_input(0, x.shape)
    for form in (x, np.asfortranarray(-x), x[::-1], np.ma.array(x * 2), interpreter.tensor(0)()):
        interpreter.set_tensor(0, form)
        interpreter.invoke()
        interpreter.get_tensor(3).fill(-1)
        np.testing.assert_array_equal(interpreter.get_tensor(0), form)
        np.testing.assert_array_equal(interpreter.get_tensor(3), relu_dense(np.asarray(form)))


def test_outputs_that_are_handed_out_stay_right_in_any_order_of_calls(rng):
    given = T("float32", (20_000,))
    model = content(graph(op("NEG", [given], given.like())))
    for _ in range(12):
        interpreter, x, y = lw.Interpreter(model_content=model), np.zeros(20_000, np.float32), 0
        held = []
        for action in rng.choice(["set", "invoke", "get", "view"], 12, p=[0.35, 0.35, 0.25, 0.05]):
            if action == "set":
                interpreter.set_tensor(0, x := rng.random(20_000, np.float32))
            elif action == "invoke":
                interpreter.invoke()
                y = -x
            elif action == "view":
                np.testing.assert_array_equal(interpreter.tensor(1)(), y)
                interpreter.tensor(0)()[:] = x = x + 1
            else:
                held.append(interpreter.get_tensor(1))
                np.testing.assert_array_equal(held[-1], y)
                held[-1].fill(7)
            np.testing.assert_array_equal(interpreter.get_tensor(0), x)
        assert all((array == 7).all() for array in held)


def test_an_output_that_is_handed_out_may_be_reshaped():
    given = T("float32", (100, 200))
    interpreter = lw.Interpreter(model_content=content(graph(op("NEG", [given], given.like()))))
    interpreter.invoke()
    interpreter.get_tensor(1).resize(20_000, refcheck=False)
    assert interpreter.get_output_details()[0]["shape"].tolist() == [100, 200]


def test_any_layout_of_an_input_gives_the_same_answer(interpreter):
    x, run = np.float32([[1, -2, 3, 4]]), caller(interpreter)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(1, 4)
    forms = x.repeat(2, 1)[:, ::2], x.astype(">f4"), unaligned, pickle.loads(pickle.dumps(x))
    for form in (x, *forms, x[:, ::-1].copy()[:, ::-1], memoryview(x)):
        run([x * 0])
        np.testing.assert_array_equal(run([form])[0], relu_dense(x))


def test_views_constants_and_inner_tensors(interpreter):
    read_input, read_output = interpreter.tensor(0), interpreter.tensor(np.int32(3))
    for value in (1, -2):
        read_input().fill(value)
        interpreter.invoke()
        np.testing.assert_array_equal(interpreter.get_tensor(2), [value * WEIGHTS.sum(1)])
        np.testing.assert_array_equal(read_output(), relu_dense(read_input()))
    np.testing.assert_array_equal(interpreter.get_tensor(1), WEIGHTS)


def test_resizing(interpreter, rng):
    for batch in (5, 0, 1):
        interpreter.resize_tensor_input(0, [batch, 4], strict=True)
        assert interpreter.get_output_details()[0]["shape"].tolist() == [batch, 3]
        x = rng.integers(-9, 9, (batch, 4)).astype(np.float32)
        np.testing.assert_array_equal(caller(interpreter)([x])[0], relu_dense(x))


def test_a_signature_runner_follows_its_input_s_shape(interpreter):
    run, x = interpreter.get_signature_runner(), np.ones((7, 4), np.float32)
    np.testing.assert_array_equal(run(i0=x)["o0"], relu_dense(x))
    assert run.get_input_details()["i0"]["shape"].tolist() == [7, 4]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda i: i.set_tensor(0, np.zeros((1, 4))), r"float32\[1, 4\].*float64\[1, 4\]"),
        (lambda i: i.set_tensor(0, np.zeros(4, np.float32)), r"the value is float32\[4\]"),
        (lambda i: i.set_tensor(0, [[1, 2], [3]]), "not an array"),
        (lambda i: i.set_tensor(3, np.zeros((1, 3), np.float32)), "not an input"),
        (lambda i: i.set_tensor("t0", 1), "no tensor"),
        (lambda i: i.get_tensor(4), "no tensor 4"),
        (lambda i: i.get_tensor(-1), "no tensor -1"),
        (lambda i: i.get_tensor(0, 1), "no subgraph 1"),
        (lambda i: i.resize_tensor_input(0, [2, 8], strict=True), r"signature \[-1, 4\]"),
        (lambda i: i.resize_tensor_input(0, [-2, 4]), "cannot take the shape"),
        (lambda i: i.resize_tensor_input(0, [2**40, 2**40]), "memory"),
        (lambda i: i.get_signature_runner("other"), 'the model has "graph0"'),
        (lambda i: i.get_signature_runner()(x=1), 'inputs are "i0"'),
        (lambda i: i.get_signature_runner()(i0=np.zeros((9, 4))), "float64"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(interpreter, misuse, message):
    x = np.float32([[1, -2, 3, 4]])
    interpreter.set_tensor(0, x)
    with pytest.raises(lw.LanewiseError, match=message):
        misuse(interpreter)
    interpreter.invoke()
    np.testing.assert_array_equal(interpreter.get_tensor(3), relu_dense(x))


def test_files_are_told_by_their_content(tmp_path):
    x, circle = np.ones((2, 4), np.float32), tables(dense())
    circle.version = 0
    for data in (content(dense()), packed(circle, b"CIR0")):
        (path := tmp_path / "model.bin").write_bytes(data)
        np.testing.assert_array_equal(
            lw.InferenceSession(path).run(None, {"t0": x})[0], relu_dense(x)
        )
        np.testing.assert_array_equal(caller(lw.Interpreter(path))([x[:1]])[0], relu_dense(x[:1]))


def test_data_may_follow_the_flatbuffer():
    model, x = tables(dense()), np.ones((1, 4), np.float32)
    model.buffers[1] = record("Buffer", offset=4097, size=WEIGHTS.nbytes)
    data = packed(model).ljust(4097, b"\0") + WEIGHTS.tobytes()
    np.testing.assert_array_equal(ours(data)([x])[0], relu_dense(x))
    with pytest.raises(lw.InvalidModelError, match="truncated"):
        lw.Interpreter(model_content=data[:-1])


def vector():
    return T("float32", (3,))


def handle():
    resource = T("resource", ())
    return resource, op("VAR_HANDLE", [], resource, "VarHandle", container="", shared_name="total")


def accumulate(x):
    """The operators that add `x` to the variable, and the sum."""
    (resource, find), old, new = handle(), vector(), vector()
    steps = [op("READ_VARIABLE", [resource], old), op("ADD", [old, x], new, "Add")]
    return [find, *steps, op("ASSIGN_VARIABLE", [resource, new], [])], new


def initialiser(computed=False):
    (resource, find), value = handle(), const([1, 2, 3], "float32")
    negate = [op("NEG", [const(-value.data, "float32")], value := vector())] if computed else []
    return Graph([find, *negate, op("ASSIGN_VARIABLE", [resource, value], [])], [], [])


def call_once(index):
    return op("CALL_ONCE", [], [], "CallOnce", init_subgraph_index=index)


def running_sum(computed=False):
    steps, total = accumulate(x := vector())
    return [Graph([call_once(1), *steps], [x], [total]), initialiser(computed)]


@pytest.mark.parametrize("computed", [False, True])
def test_variables_carry_over_until_reset(computed, rng):
    interpreter = lw.Interpreter(model_content=content(*running_sum(computed)))
    run, x = caller(interpreter), np.float32([10, 20, 30])
    for _ in range(2):
        for count in range(1, 4):
            np.testing.assert_array_equal(run([x])[0], count * x + [1, 2, 3])
        interpreter.reset_all_variables()
    compare(rng, *running_sum(computed))


def test_a_session_carries_variables_too():
    session, feeds = lw.InferenceSession(content(*running_sum())), {"t0": np.ones(3, np.float32)}
    assert [session.run(None, feeds)[0][0] for _ in range(3)] == [2, 3, 4]


def test_signatures_share_variables():
    (resource, find), value = handle(), vector()
    peek = Graph([call_once(1), find, op("READ_VARIABLE", [resource], value)], [], [value])
    interpreter = lw.Interpreter(model_content=content(*running_sum(), peek))
    add, read = map(interpreter.get_signature_runner, ("graph0", "graph2"))
    assert read()["o0"].tolist() == [1, 2, 3]
    add(i0=np.float32([1, 1, 1]))
    caller(interpreter)([np.float32([5, 5, 5])])
    assert read()["o0"].tolist() == [7, 8, 9]
    assert add(i0=np.float32([1, 1, 1]))["o0"].tolist() == [8, 9, 10]


def test_a_branch_may_assign_a_variable(rng):
    x, y, sign, test = vector(), vector(), T("float32", (1,)), T("bool", (1,))
    choose = op("IF", [test, x], y, "If", then_subgraph_index=2, else_subgraph_index=3)
    main = graph(call_once(1), op("LESS", [sign, const([0], "float32")], test), choose)
    steps, total = accumulate(given := vector())
    otherwise = graph(op("NEG", [vector()], vector()))
    compare(rng, main, initialiser(), Graph(steps, [given], [total]), otherwise, runs=12)


def test_a_loop_may_assign_a_variable(rng):
    def carried():
        return [T("int32", (1,)), vector()]

    inputs, outputs = carried(), carried()
    loop = op("WHILE", inputs, outputs, "While", cond_subgraph_index=2, body_subgraph_index=3)
    main = Graph([call_once(1), loop], inputs, outputs)
    seen, going = carried(), T("bool", (1,))
    condition = Graph([op("LESS", [seen[0], const([4])], going)], seen, [going])
    (count, x), following = carried(), T("int32", (1,))
    steps, total = accumulate(x)
    body = Graph(
        [*steps, op("ADD", [count, const([1])], following, "Add")], [count, x], [following, total]
    )
    starts = iter([0, 9, 3, 1])
    compare(
        rng,
        main,
        initialiser(),
        condition,
        body,
        runs=4,
        inputs=lambda: [np.int32([next(starts)]), x.random(rng)],
    )


def test_shapes_computed_in_the_model_follow_the_batch():
    x, shape, batch = (
        T("float32", (1, 2, 3), fields={"shape_signature": [-1, 2, 3]}),
        T("int32", (3,)),
        T("int32", ()),
    )
    flat, y = T("int32", (2,)), T("float32", (1, 6))
    bounds = [const([0]), const([1]), const([1])]
    session = lw.InferenceSession(
        content(
            graph(
                op("SHAPE", [x], shape),
                op("STRIDED_SLICE", [shape, *bounds], batch, "StridedSlice", shrink_axis_mask=1),
                op("PACK", [batch, const(6)], flat, "Pack", values_count=2),
                op("RESHAPE", [x, flat], y),
            )
        )
    )
    for count in (1, 4, 9):
        values = np.arange(count * 6, dtype=np.float32).reshape(count, 2, 3)
        np.testing.assert_array_equal(
            session.run(None, {"t0": values})[0], values.reshape(count, 6)
        )


def test_lengths_that_keep_changing_share_a_plan(interpreter, monkeypatch, rng):
    made, plan = [], runner._plan
    monkeypatch.setattr(runner, "_plan", lambda *given: made.append(1) or plan(*given))
    for batch in (3, 9, 4, 50, 7, 3, 21, 2):
        x = rng.integers(-9, 9, (batch, 4)).astype(np.float32)
        interpreter.resize_tensor_input(0, x.shape)
        np.testing.assert_array_equal(caller(interpreter)([x])[0], relu_dense(x))
    assert len(made) <= 3


def first_operator(model):
    return model.subgraphs[0].operators[0]


def weights(model):
    return model.subgraphs[0].tensors[1]


def first_code(model):
    return model.operatorCodes[0]


INVALID, UNSUPPORTED = lw.InvalidModelError, lw.UnsupportedError
BLOCKS = {"details_type": 3, "details": record("BlockwiseQuantization")}


@pytest.mark.parametrize(
    ("part", "fields", "error", "message"),
    [
        (weights, {"shape": [3, 5]}, INVALID, "takes 60 bytes, but its buffer has 48"),
        (weights, {"shape": [3, 3]}, INVALID, "takes 36 bytes, but its buffer has 48"),
        (weights, {"shape": [-3, -4]}, INVALID, "negative dimension"),
        (weights, {"buffer": 7}, INVALID, "buffer 7 is out of range"),
        (weights, {"buffer": 0}, INVALID, "nothing before it defines tensor 1"),
        (weights, {"type": 5}, INVALID, "does not hold 12 strings"),
        (weights, {"type": -2}, UNSUPPORTED, "GGML_Q4_0"),
        (weights, {"sparsity": record("SparsityParameters")}, INVALID, "sparse"),
        (
            weights,
            {"quantization": record("QuantizationParameters", **BLOCKS)},
            UNSUPPORTED,
            "MultiAxisQuantization",
        ),
        (first_operator, {"inputs": [0, 4]}, INVALID, "tensor 4 is out of range"),
        (first_operator, {"inputs": [0, -2]}, INVALID, "tensor -2 is out of range"),
        (first_operator, {"inputs": [0]}, INVALID, "FULLY_CONNECTED"),
        (first_operator, {"outputs": [-1]}, INVALID, "tensor -1 is out of range"),
        (first_operator, {"opcodeIndex": 2}, INVALID, "code 2 is out of range"),
        (lambda model: model.subgraphs[0], {"outputs": [9]}, INVALID, "tensor 9 is out of range"),
        (lambda model: model, {"subgraphs": []}, INVALID, "no graph"),
        (first_code, {"builtinCode": 32, "customCode": "Mine\x1b"}, UNSUPPORTED, r"Mine\\u001b"),
        (first_code, {"builtinCode": -2}, UNSUPPORTED, "INSTANCE_NORM"),
        (first_code, {"builtinCode": 30}, UNSUPPORTED, "SKIP_GRAM"),
        (first_code, {"builtinCode": 129}, INVALID, "calls itself"),
    ],
)
def test_a_bad_file_is_refused_at_load(part, fields, error, message):
    model = tables(dense())
    vars(part(model)).update(fields)
    with pytest.raises(error, match=message):
        lw.Interpreter(model_content=packed(model))


def test_every_truncation_is_refused():
    data = content(*running_sum())
    for length in range(len(data.rstrip(b"\0"))):
        with pytest.raises(lw.InvalidModelError):
            lw.Interpreter(model_content=data[:length])


def test_a_changed_byte_gives_an_answer_or_a_refusal(rng):
    x, hidden, y = (T("int8", (1, 4, 4, 2), 0.1, 3) for _ in range(3))
    w, bias = const(np.ones((2, 3, 3, 2)), "int8", [0.1, 0.2]), const([5, 6], "int32", [0.01, 0.02])
    convolve = op("CONV_2D", [x, w, bias], hidden, "Conv2D", stride_h=1, stride_w=1)
    data, refusals = content(graph(convolve, op("ADD", [x, hidden], y, "Add"))), 0
    for position in rng.integers(0, len(data), 300):
        damaged = bytearray(data)
        damaged[position] ^= 1 << rng.integers(8)
        refusals += 1
        with contextlib.suppress(lw.LanewiseError):
            interpreter = lw.Interpreter(model_content=damaged)
            if all(d["shape"].prod(dtype=float) < 1e4 for d in interpreter.get_input_details()):
                interpreter.invoke()
            refusals -= 1
    assert 50 < refusals < 250
