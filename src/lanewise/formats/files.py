"""Opens a model of any format, told by its content."""

import os
from pathlib import Path

from lanewise.errors import InvalidModelError, quote
from lanewise.graph.model import Model

ModelSource = str | os.PathLike[str] | bytes


def load(source: ModelSource) -> Model:
    if isinstance(source, bytes | bytearray | memoryview):
        content, folder = bytes(source), None
    else:
        try:
            content, folder = Path(source).read_bytes(), Path(source).parent
        except OSError as error:
            raise InvalidModelError(f"cannot read {quote(source)}: {error.strerror}") from None
    from lanewise.formats import onnx_reader  # onnx is slow to import

    return onnx_reader.read(content, folder)
