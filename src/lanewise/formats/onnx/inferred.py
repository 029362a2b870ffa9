"""The types and shapes that a model's operators imply for its outputs, by ONNX's own inference."""

import importlib.machinery
import importlib.util
import math
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lanewise.formats.onnx import reader
from lanewise.formats.onnx.messages import protos
from lanewise.model.graph import Port

_LARGEST_READ = 128  # elements; inference reads the values of shapes and axes, but not weights
_PATIENCE = 20  # seconds

# The inference is native code that a malformed model can crash, so it gets a process of its own.
# That loads one extension module, and none of the Python of the package around it.
_CHILD = """
import contextlib, importlib.util, os, sys
with contextlib.suppress(ImportError, ValueError):  # where the system can cap memory
    import resource
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
with contextlib.suppress(AttributeError, OSError):  # a Windows wheel keeps its libraries there
    os.add_dll_directory(os.path.dirname(sys.argv[1]) + ".libs")
spec = importlib.util.spec_from_file_location("onnx_cpp2py_export", sys.argv[1])
spec.loader.exec_module(native := importlib.util.module_from_spec(spec))
model = sys.stdin.buffer.read()
sys.stdout.buffer.write(native.shape_inference.infer_shapes(model, False, False, True))
"""


def _tensors(graph: protos.GraphProto) -> Iterator[protos.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from _tensors(attribute.g)


def _outline(proto: protos.ModelProto, inputs: Sequence[Port]) -> bytes:
    """The model without its weights, and with the sizes that `inputs` fix."""
    for tensor in _tensors(proto.graph):
        if math.prod(tensor.dims) > _LARGEST_READ:
            bare = protos.TensorProto(dims=tensor.dims, data_type=tensor.data_type)
            bare.name, bare.data_location = tensor.name, protos.TensorProto.EXTERNAL
            tensor.CopyFrom(bare)
    shapes = {port.name: port.shape or () for port in inputs}
    for info in proto.graph.input:
        dims = info.type.tensor_type.shape.dim
        for dim, size in zip(dims, shapes.get(info.name, ()), strict=False):
            if isinstance(size, int):
                dim.dim_value = size
    return bytes(proto.SerializeToString())


def infer(content: bytes, inputs: Sequence[Port]) -> bytes | None:
    """A serialised graph that holds only the outputs, or None if the inference did not finish."""
    folders = getattr(importlib.util.find_spec("onnx"), "submodule_search_locations", None)
    native = importlib.machinery.PathFinder.find_spec("onnx_cpp2py_export", folders)
    # A frozen program's executable is that program, and not Python.
    if not native or not native.origin or getattr(sys, "frozen", False):
        return None
    command = [sys.executable, "-I", "-S", "-c", _CHILD, native.origin]
    outline = _outline(reader.parse(content), inputs)
    try:
        done = subprocess.run(
            command, input=outline, capture_output=True, timeout=_PATIENCE, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    outputs = protos.ModelProto.FromString(done.stdout).graph.output
    return bytes(protos.GraphProto(output=outputs).SerializeToString())


def completed(declared: Sequence[Port], inferred: bytes) -> list[Port]:
    """The outputs with what `infer` found, but not the names that it makes up for unknown sizes."""

    def complete(port: Port, info: protos.ValueInfoProto) -> Port:
        found = reader.port_of(info, port.name)
        own = port.shape or ()
        shape = found.shape and tuple(
            None if str(size).startswith("unk__") and size not in own else size
            for size in found.shape
        )
        return replace(found, shape=shape)

    return [*map(complete, declared, protos.GraphProto.FromString(inferred).output)]
