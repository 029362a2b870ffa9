"""Each contestant's best way to do a case. One that has none raises `NotImplementedError`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import Call
from benchmarks.operator_cases import Case

_loaded: dict[str, list[Any]] = {}


def _arguments(case: Case) -> list[Any]:
    if case.name not in _loaded:
        _loaded.clear()
        _loaded[case.name] = case.arguments()
    return _loaded[case.name]


def _axis(case: Case) -> Any:
    default = None if "reduce" in case.function else 0 if "scatter" in case.function else -1
    return case.keywords.get("axis", default)


def _pick(case: Case, ways: dict[str, Call]) -> Call:
    if case.function not in ways:
        raise NotImplementedError
    return ways[case.function]


def _range_type(case: Case) -> dict[str, Any]:
    """Whole bounds give int64 without being told."""
    is_needed = case.function == "arange" and case.dtype != "int64"
    return {"dtype": np.dtype(case.dtype)} if is_needed else {}


def lanewise(case: Case, threads: int) -> Call:
    import lanewise as lw

    lw.set_num_threads(threads)
    function, keywords = getattr(lw, case.function), {**case.keywords, **_range_type(case)}
    bound = inspect.signature(function).bind(*_arguments(case), **keywords)
    return functools.partial(function, *bound.args, **bound.kwargs)


def floor(case: Case, _threads: int) -> Call:
    """On one thread: a copy if the result is as large as the input, a read or a fill otherwise."""
    if case.function == "arange":
        return functools.partial(np.full, case.shape, 1, case.dtype)
    arrays = [
        (a[:, 0] if 0 in a.strides else a).ravel("K").view(f"u{a.itemsize}")
        for a in _arguments(case)
    ]
    copies = case.function.endswith(("softmax", "hardmax")) or case.updates
    steps = [arrays[0].copy if copies else arrays[0].max, *(a.max for a in arrays[1:])]
    return steps[0] if len(steps) == 1 else lambda: [step() for step in steps]


def numpy(case: Case, _threads: int) -> Call:
    x, *others = _arguments(case)
    axis, beta, k = _axis(case), case.keywords.get("beta"), case.keywords.get("k", 0)
    if case.function == "arange":
        return functools.partial(np.arange, x, *others, **_range_type(case))

    def shifted() -> Any:
        below = x - x.max(axis, keepdims=True)
        return np.multiply(below, beta, out=below) if beta else below

    def softmax() -> Any:
        y = shifted()
        np.exp(y, out=y)
        return np.divide(y, y.sum(axis, keepdims=True), out=y)

    def log_softmax() -> Any:
        y = shifted()
        return np.subtract(y, np.log(np.exp(y).sum(axis, keepdims=True)), out=y)

    def hardmax() -> Any:
        y = np.zeros_like(x)
        np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
        return y

    def top_k(y: Any) -> Any:
        if k in (1, y.shape[axis]):
            order = y.argmax(axis, keepdims=True) if k == 1 else np.flip(y.argsort(axis), axis)
            return np.take_along_axis(y, order, axis), order
        best = np.argpartition(y, -k, axis).take(np.arange(-k, 0), axis)
        values = np.take_along_axis(y, best, axis)
        order = np.flip(values.argsort(axis), axis)
        return np.take_along_axis(values, order, axis), np.take_along_axis(best, order, axis)

    def scatter(place: Any) -> Any:
        y = x.copy()
        combine = {"add": np.add.at, "max": np.maximum.at}.get(case.keywords.get("reduction", ""))
        (combine or np.ndarray.__setitem__)(y, place, others[1])
        return y

    if case.function == "scatter_elements":
        place = list(np.indices(others[0].shape, sparse=True))
        place[axis] = others[0]
        return functools.partial(scatter, tuple(place))
    ways: dict[str, Call] = {
        "softmax": softmax,
        "log_softmax": log_softmax,
        "hardmax": hardmax,
        "logsumexp": lambda: np.log(np.exp(x - (m := x.max(axis, keepdims=True))).sum(axis)) + m.T,
        "top_k": lambda: top_k(x),
        "log_softmax_top_k": lambda: top_k(log_softmax()),
        "argmax": functools.partial(x.argmax, axis),
        "reduce_max": functools.partial(x.max, axis),
        "reduce_prod": functools.partial(x.prod, axis),
        "scatter_nd": lambda: scatter(tuple(others[0].T)),
    }
    return _pick(case, ways)


def torch(case: Case, threads: int) -> Call:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    if case.function == "arange":
        return functools.partial(torch.arange, *_arguments(case), dtype=getattr(torch, case.dtype))

    def tensor(array: Any) -> Any:
        if 0 in array.strides:
            return tensor(array[:, :1].copy()).expand(array.shape)
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))

    x, *others = map(tensor, _arguments(case))
    axis, beta, k = _axis(case), case.keywords.get("beta"), case.keywords.get("k", 0)
    reduction = {"add": "sum", "max": "amax"}.get(case.keywords.get("reduction", ""))
    if case.function == "scatter_nd" and others[0].shape[1] == 1:
        rows = torch.index_add if reduction else torch.index_copy
        return functools.partial(rows, x, 0, others[0][:, 0], others[1])
    scatter: Callable[..., Any] = torch.scatter_reduce if reduction else torch.scatter
    ways: dict[str, Call] = {
        "softmax": (lambda: torch.softmax(x * beta, axis))
        if beta
        else functools.partial(torch.softmax, x, axis),
        "log_softmax": functools.partial(torch.log_softmax, x, axis),
        "hardmax": lambda: torch.zeros_like(x).scatter_(axis, x.max(axis, True).indices, 1),
        "logsumexp": functools.partial(torch.logsumexp, x, axis),
        "top_k": functools.partial(torch.topk, x, k, axis),
        "log_softmax_top_k": lambda: torch.topk(torch.log_softmax(x, axis), k, axis),
        "argmax": functools.partial(torch.argmax, x, axis),
        "reduce_max": x.max if axis is None else functools.partial(torch.amax, x, axis),
        "reduce_prod": functools.partial(torch.prod, x, axis),
        "scatter_elements": functools.partial(
            scatter, x, axis, *others, *filter(None, [reduction])
        ),
        "scatter_nd": lambda: torch.index_put(x, others[0].unbind(1), others[1], bool(reduction)),
    }
    return _pick(case, ways)


def _onnx(case: Case) -> tuple[bytes, dict[str, Any]]:
    """A model of the fewest nodes that do the case, and its feeds."""
    from onnx import helper, numpy_helper, parser

    arguments, axis = _arguments(case), _axis(case)
    if case.function == "arange":
        arguments = [np.array(bound, case.dtype) for bound in arguments]
    feeds = dict(zip("abc", arguments, strict=False))
    how, axes = case.keywords.get("reduction", "none"), "" if axis is None else ", axes"
    scaled, x = ("s = Mul(a, beta)", "s") if "beta" in case.keywords else ("", "a")
    graphs = {
        "softmax": f"{scaled} y = Softmax<axis={axis}>({x})",
        "log_softmax": f"y = LogSoftmax<axis={axis}>(a)",
        "hardmax": f"y = Hardmax<axis={axis}>(a)",
        "logsumexp": f"y = ReduceLogSumExp<keepdims=0>(a{axes})",
        "top_k": f"y, i = TopK<axis={axis}>(a, k)",
        "log_softmax_top_k": f"s = LogSoftmax<axis={axis}>(a) y, i = TopK<axis={axis}>(s, k)",
        "argmax": f"i = ArgMax<axis={axis}, keepdims=0>(a)",
        "reduce_max": f"y = ReduceMax<keepdims=0>(a{axes})",
        "reduce_prod": f"y = ReduceProd<keepdims=0>(a{axes})",
        "arange": "y = Range(a, b, c)",
        "scatter_elements": f'y = ScatterElements<axis={axis}, reduction="{how}">(a, b, c)',
        "scatter_nd": f'y = ScatterND<reduction="{how}">(a, b, c)',
    }
    if case.function not in graphs or case.dtype == "bfloat16":  # onnxruntime cannot be fed it
        raise NotImplementedError
    header = '<ir_version: 10, opset_import: ["" : 20]>'
    model = parser.parse_model(f"{header} g () => () {{ {graphs[case.function]} }}")
    graph = model.graph
    for name, array in feeds.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
    for name in graph.node[-1].output:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(case.dtype if name == "y" else "int64"))
        graph.output.append(helper.make_tensor_value_info(name, kind, None))
    constants = {
        "axes": np.ravel(axis or 0),
        "k": np.ravel(case.keywords.get("k", 0)),
        "beta": np.float32(case.keywords.get("beta", 1)),
    }
    used = {name for node in graph.node for name in node.input} & constants.keys()
    graph.initializer.extend(numpy_helper.from_array(constants[name], name) for name in used)
    return model.SerializeToString(), feeds


def _session(runtime: Any, case: Case, threads: int) -> Call:
    content, feeds = _onnx(case)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return functools.partial(runtime.InferenceSession(content, options).run, None, feeds)


def onnxruntime(case: Case, threads: int) -> Call:
    import onnxruntime

    return _session(onnxruntime, case, threads)


def session(case: Case, threads: int) -> Call:
    import lanewise

    return _session(lanewise, case, threads)


def litert(case: Case, threads: int) -> Call:
    """From an array to new arrays, like the others: `set_tensor`, `invoke` and `get_tensor`."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.interpreter import Interpreter

    function, axis = case.function.removeprefix("quantized_"), _axis(case)
    names = {"argmax": "ARG_MAX", "top_k": "TOPK_V2"}
    code = getattr(schema.BuiltinOperator, names.get(function, function.upper()), None)
    is_last = axis == -1 or function in ("argmax", "reduce_max", "reduce_prod")
    has_dtype = case.dtype == "float32" or "int" in case.dtype
    if code is None or case.updates or not is_last or not has_dtype:
        raise NotImplementedError
    (x,) = _arguments(case)
    model, graph, node = schema.ModelT(), schema.SubGraphT(), schema.OperatorT()
    model.version, model.subgraphs, model.buffers = 3, [graph], [schema.BufferT()]
    model.operatorCodes = [schema.OperatorCodeT()]
    model.operatorCodes[0].builtinCode = model.operatorCodes[0].deprecatedBuiltinCode = code
    graph.tensors, graph.operators = [], [node]

    def tensor(dtype: str, shape: Any, scale: float = 0, zero: int = 0, data: Any = None) -> int:
        item = schema.TensorT()
        item.type, item.shape = getattr(schema.TensorType, dtype.upper()), list(shape)
        if scale and "int8" in dtype:
            item.quantization = schema.QuantizationParametersT()
            item.quantization.scale, item.quantization.zeroPoint = [scale], [zero]
        if data is not None:
            item.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT())
            model.buffers[-1].data = np.ravel(data).astype(dtype).view(np.uint8)
        graph.tensors.append(item)
        return len(graph.tensors) - 1

    graph.inputs = [tensor(case.dtype, x.shape, case.keywords.get("input_scale", 0))]
    node.inputs, low = list(graph.inputs), -128 if case.dtype == "int8" else 0
    if "softmax" in function:
        output = (1 / 16, low + 255) if function == "log_softmax" else (1 / 256, low)
        node.outputs = [tensor(case.dtype, x.shape, *output)]
    elif function == "top_k":
        shape = (*x.shape[:-1], case.keywords["k"])
        node.inputs.append(tensor("int32", [], data=shape[-1]))
        node.outputs = [tensor(case.dtype, shape), tensor("int32", shape)]
    else:
        axes = np.ravel(range(x.ndim) if axis is None else axis) % x.ndim
        node.inputs.append(tensor("int32", axes.shape, data=axes))
        dtype = "int64" if function == "argmax" else case.dtype
        node.outputs = [tensor(dtype, np.delete(x.shape, axes))]
    options = {"softmax": "Softmax", "argmax": "ArgMax"}.get(function)
    if options := options or ("Reducer" if "reduce" in function else None):
        node.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
        node.builtinOptions = getattr(schema, f"{options}OptionsT")()
        node.builtinOptions.beta = case.keywords.get("beta", 1.0)
        node.builtinOptions.outputType = schema.TensorType.INT64
    graph.outputs, builder = node.outputs, flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = Interpreter(model_content=bytes(builder.Output()), num_threads=threads)
    interpreter.allocate_tensors()

    def call() -> Any:
        interpreter.set_tensor(0, x)
        interpreter.invoke()
        return [interpreter.get_tensor(output) for output in node.outputs]

    return call
