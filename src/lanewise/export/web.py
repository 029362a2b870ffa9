"""Makes a WebAssembly object loadable from JavaScript, with no linker.

LLVM's object is a valid module as it stands: its data lie from address 0 on, and it imports a
memory and a stack pointer. A section that is added here says where all else goes, so no text from
a model is written into JavaScript.
"""

import itertools
import json
from pathlib import Path
from typing import Any

from lanewise.dtypes import INT64, DType
from lanewise.export.linking import Linked
from lanewise.export.objects import Compiled
from lanewise.export.planning import Parameter, Planned
from lanewise.model.constants import ALIGNMENT

_SECTION = b"lanewise"


def array_type(dtype: DType) -> str:
    """Floats that JavaScript lacks are passed as their bits."""
    if dtype.is_float and dtype.bits >= 32:
        return f"Float{dtype.bits}Array"
    kind = "Int" if dtype.kind == "int" else "Uint"
    return f"{'Big' * (dtype.bits == 64)}{kind}{8 * dtype.itemsize}Array"


def described(tensor: Parameter) -> dict[str, Any]:
    """As the loaded model's `inputs` and `outputs` show it."""
    plain = {"name": tensor.name, "type": str(tensor.dtype), "dims": tensor.shape}
    if tensor.scale is None:
        return plain
    return plain | {"scale": tensor.scale, "zeroPoint": tensor.zero_point}


def module(planned: Planned, linked: Linked, compiled: Compiled, name: str) -> bytes:
    """Its memory holds the data, the stack, the arena, the tensors and the shapes that vary."""
    tensors = *planned.inputs, *planned.outputs
    shapes = [len(tensor.shape) * INT64.itemsize for tensor in tensors if tensor.varies]
    below = len(compiled.code) + compiled.stack_bytes  # the file is longer than its data
    sizes = [below, linked.arena_bytes, *(tensor.bytes for tensor in tensors), *shapes]
    *arguments, end = itertools.accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)
    arena, *places = arguments
    shape_places = iter(places[len(tensors) :])
    placed = [
        {"tensor": described(tensor), "array": array_type(tensor.dtype), "at": at}
        | ({"shapeAt": next(shape_places)} if tensor.varies else {})
        for tensor, at in zip(tensors, places, strict=False)
    ]
    count = len(planned.inputs)
    layout = {"name": name, "arena": arena, "end": end, "arguments": arguments}
    layout |= {"inputs": placed[:count], "outputs": placed[count:], "errors": linked.errors}
    content = bytes([len(_SECTION)]) + _SECTION + json.dumps(layout).encode()
    length = [len(content) >> 7 * digit & 0x7F | 0x80 * (digit < 4) for digit in range(5)]
    return compiled.code + bytes([0, *length]) + content


def loader(name: str) -> bytes:
    text = Path(__file__).with_name("loader.mjs").read_bytes()
    return text.replace(b"net.wasm", f"{name}.wasm".encode())
