"""Writes the C header of an exported model."""

from collections.abc import Iterator, Sequence

from lanewise.dtypes import FLOAT32, FLOAT64, DType
from lanewise.export.linking import Linked
from lanewise.export.planning import Parameter, Planned

_PLAIN = frozenset(range(0x20, 0x7F)) - frozenset(b'"\\?')  # a ? could start a trigraph

_TEMPLATE = """\
/* The interface of the model {name}, written by Lanewise.
 * {platform}
 */
#ifndef {macro}_H_INCLUDED
#define {macro}_H_INCLUDED

#include <stdint.h>

/* The arena holds temporaries and the model's state. Each caller needs its own. */
#define {macro}_ARENA_BYTES {arena_bytes}
#define {macro}_ARENA_ALIGNMENT {alignment}
/* The deepest stack of a call, without that of memcpy, memset and the compiler's runtime. */
#define {macro}_STACK_BYTES {stack_bytes}

/* Tensors are dense and row-major. Where one has a scale, a stored value q stands for the real
 * number SCALE * (q - ZERO_POINT). */
{tensors}
/* The message for each code that {name}_run returns. A _ stands for a value at fault. */
#define {macro}_ERROR_COUNT {error_count}
#define {macro}_ERROR_MESSAGES {{ \\
{errors}}}

#ifdef __cplusplus
extern "C" {{
#endif

/* Prepares an arena for its first run. Called again, it resets the model's state. */
void {name}_init(void *arena);

/* Runs the model once. The arena and the outputs must not overlap anything else that is passed.
 * Returns 0, or an error code: the outputs are then undefined, and the state is as it was. */
int {name}_run({parameters});

#ifdef __cplusplus
}}
#endif

#endif
"""


def _string(text: str) -> str:
    """A literal: all text from a model goes through here, and none of it into a comment."""
    data = text.encode("utf-8", "backslashreplace")
    return '"' + "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in data) + '"'


def _type(dtype: DType) -> str:
    """Floats that C lacks are passed as their bits."""
    if dtype in (FLOAT32, FLOAT64):
        return "float" if dtype is FLOAT32 else "double"
    return f"{'' if dtype.kind == 'int' else 'u'}int{8 * dtype.itemsize}_t"


def _described(name: str, place: str, tensor: Parameter) -> Iterator[str]:
    macro = f"#define {name.upper()}_{place.upper()}"
    yield f"typedef {_type(tensor.dtype)} {name}_{place}_t; /* {tensor.dtype} */"
    yield f"{macro}_NAME {_string(tensor.name)}"
    yield f"{macro}_RANK {len(tensor.shape)}"
    yield f"{macro}_SHAPE {{{', '.join(map(str, tensor.shape or [1]))}}}"
    yield f"{macro}_ELEMENTS {tensor.bytes // tensor.dtype.itemsize}"
    if tensor.varies:
        yield f"/* Those are the most. A run writes the shape that it has to {place}_shape. */"
    if tensor.scale is not None:
        yield f"{macro}_SCALE {tensor.scale:.8e}f"
        yield f"{macro}_ZERO_POINT ({tensor.zero_point})"
    yield ""


def _numbered(kind: str, tensors: Sequence[Parameter]) -> dict[str, Parameter]:
    return {f"{kind}{number}": tensor for number, tensor in enumerate(tensors)}


def header(planned: Planned, linked: Linked, name: str, platform: str, stack_bytes: int) -> str:
    inputs, outputs = _numbered("input", planned.inputs), _numbered("output", planned.outputs)
    parameters = [
        "void *arena",
        *(f"const {_type(tensor.dtype)} *{place}" for place, tensor in inputs.items()),
        *(f"{_type(tensor.dtype)} *{place}" for place, tensor in outputs.items()),
        *(f"int64_t *{place}_shape" for place, tensor in outputs.items() if tensor.varies),
    ]
    lines = [line for item in (inputs | outputs).items() for line in _described(name, *item)]
    return _TEMPLATE.format(
        name=name,
        macro=name.upper(),
        platform=platform,
        arena_bytes=linked.arena_bytes,
        alignment=linked.alignment,
        stack_bytes=stack_bytes,
        tensors="\n".join(lines),
        error_count=len(linked.errors),
        errors="".join(f"    {_string(text)}, \\\n" for text in ("no error", *linked.errors)),
        parameters=", ".join(parameters),
    )
