"""Reads a model as a session's options ask."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from lanewise.errors import InvalidInputError, quote
from lanewise.formats import files
from lanewise.formats.external import Supplied
from lanewise.model.graph import Model, Port
from lanewise.session.loaded import with_dimensions
from lanewise.session.options import DATA_FOLDER, SessionOptions


def open_model(source: files.ModelSource, options: SessionOptions) -> Model:
    initializers = options._initializers | options._external_initializers
    folder = options._entries.get(DATA_FOLDER) if isinstance(source, bytes) else None
    if initializers or options._data_files or folder:
        supplied = Supplied(initializers, options._data_files, Path(folder) if folder else None)
        model = files.load_with(source, supplied)
    else:
        model = files.load(source)
    # Not so for `add_initializer`, whose weights are meant to be shared by several models.
    for name in options._external_initializers.keys() - model.constants.keys():
        raise InvalidInputError(f"the model has no initializer {quote(name)} to replace")
    return _with_denotations(with_dimensions(model, options._dimensions), options._denotations)


def _with_denotations(model: Model, sizes: Mapping[str, int]) -> Model:
    """The model with those dimensions of its inputs fixed that have these meanings."""

    def fixed(port: Port) -> Port:
        shape = list(port.shape or ())
        for axis, meaning in model.metadata.get("denotations", {}).get(port.name, ()):
            if (size := sizes.get(meaning.lower())) is None:
                continue
            if isinstance(shape[axis], int) and shape[axis] != size:
                raise InvalidInputError(
                    f"axis {axis} of input {quote(port.name)} has length {shape[axis]}, "
                    f"but {quote(meaning)} is overridden with {size}"
                )
            shape[axis] = size
        return replace(port, shape=port.shape and tuple(shape))

    return replace(model, graph=replace(model.graph, inputs=tuple(map(fixed, model.graph.inputs))))
