"""The other runtimes that `bench` and `compare` run, each in a process of its own."""

import functools
import importlib
import importlib.util
import os
import textwrap
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, Literal, TypeVar

from lanewise.errors import InvalidInputError, LanewiseError, UnsupportedError
from lanewise.model.graph import Model

Peer = Literal["onnxruntime", "litert"]
Feeds = Mapping[str, Any]
Result = TypeVar("Result")
FAST = "lanewise-fast"  # with that precision
_MODULES = {
    "lanewise": "lanewise",
    FAST: "lanewise",
    "onnxruntime": "onnxruntime",
    "litert": "ai_edge_litert.interpreter",
}


def peer_for(model: Model, wanted: Peer | None) -> Peer:
    """The installed peer that reads this model's format."""
    form = model.metadata.get("format", "onnx")
    peer: Peer = "onnxruntime" if form == "onnx" else "litert"
    if form == "circle" or wanted not in (None, peer):
        raise InvalidInputError(f"{wanted or peer} does not read {form} files")
    package = _MODULES[peer].partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise UnsupportedError(f"{peer} is not installed: pip install {package.replace('_', '-')}")
    return peer


def ask(
    process: ProcessPoolExecutor, runtime: str, task: Callable[..., Result], *given: Any
) -> Result:
    try:
        return process.submit(task, *given).result()
    except BrokenProcessPool:
        raise LanewiseError(f"{runtime} crashed") from None
    except LanewiseError:
        raise
    except Exception as error:  # a peer has exceptions of its own
        raise LanewiseError(f"{runtime} failed: {textwrap.shorten(str(error), 400)}") from None


def _module(runtime: str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return importlib.import_module(_MODULES[runtime])


def preload(runtime: str) -> None:
    _module(runtime)


def _options(runtime: str, threads: int) -> Any:
    options = _module(runtime).SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if runtime == FAST:
        options.precision = "fast"
    return options


def _litert(path: Path, feeds: Feeds, **options: Any) -> tuple[Any, Callable[[], list[Any]]]:
    """An interpreter, and a call that runs it. `feeds` are in the model's order."""
    interpreter = _module("litert").Interpreter(str(path), **options)
    given = [
        (d["index"], x)
        for d, x in zip(interpreter.get_input_details(), feeds.values(), strict=False)
    ]
    for (index, array), details in zip(given, interpreter.get_input_details(), strict=True):
        if array.shape != tuple(details["shape"]):
            interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    outputs = [details["index"] for details in interpreter.get_output_details()]

    def call() -> list[Any]:
        for index, array in given:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return interpreter, call


def prepared(runtime: str, path: Path, feeds: Feeds, threads: int) -> Callable[[], list[Any]]:
    """A call that gives the model's outputs."""
    if runtime == "litert":
        return _litert(path, feeds, num_threads=threads)[1]
    session = _module(runtime).InferenceSession(path, _options(runtime, threads))
    return functools.partial(session.run, None, feeds)


def litert_tensors(path: Path, feeds: Feeds, indices: Mapping[str, int]) -> dict[str, Any]:
    """The tensors at these positions, from LiteRT's reference kernels."""
    resolver = _module("litert").OpResolverType.BUILTIN_REF
    interpreter, call = _litert(
        path, feeds, experimental_op_resolver_type=resolver, experimental_preserve_all_tensors=True
    )
    call()
    return {name: interpreter.get_tensor(index) for name, index in indices.items()}


def onnxruntime_tensors(path: Path, feeds: Feeds, names: Collection[str]) -> dict[str, Any]:
    """Those of the named tensors that the file has, computed node by node."""
    import onnx  # slow to import

    onnxruntime, options = _module("onnxruntime"), _options("onnxruntime", 0)
    model = onnx.load(path, "protobuf")
    outputs = [info.name for info in model.graph.output]
    inner = [n for node in model.graph.node for n in node.output if n in names and n not in outputs]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip([*outputs, *inner], session.run(None, feeds), strict=True))
