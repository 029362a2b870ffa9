"""Damaged TFLite models."""

import contextlib
import random
import struct

import numpy as np
from support.tflite_helpers import circle, packed

import lanewise as lw
from fuzzing import damage
from fuzzing.guards import guarded

_UNREAD = ("name", "description", "metadata", "hasRank", "version")


def _fields(table):
    """Every field below this table that holds numbers."""
    for name, value in vars(table).items():
        if isinstance(value, int | float | np.ndarray) and name not in _UNREAD:
            # Options and shapes are what the operators compute with.
            yield from [(table, name)] * (4 if "Options" in type(table).__name__ else 1)
            yield from [(table, name)] * (2 if name in ("shape", "data") else 0)
        for inner in value if isinstance(value, list) else [value]:
            if hasattr(inner, "Pack"):
                yield from _fields(inner)


def _change(rng, table, name):
    old = getattr(table, name)
    if isinstance(old, bool):
        return not old
    if name in ("builtinCode", "deprecatedBuiltinCode"):
        table.builtinCode = rng.randrange(160)
        table.deprecatedBuiltinCode = min(table.builtinCode, 127)
        return getattr(table, name)
    if not isinstance(old, np.ndarray):
        return damage.number(rng, old, 32)
    if name == "data" and len(old) % 4 == 0 and rng.random() < 0.9:
        return damage.values(rng, old.view(np.int32)).view(np.uint8)
    with np.errstate(all="ignore"):
        items = damage.listed(rng, old.tolist(), lambda item: damage.number(rng, item))
        return np.array(items).astype(old.dtype)


def _resize(rng, model):
    """One length changes in all the computed tensors, so that they still fit each other."""
    tensors = [t for t in model.subgraphs[0].tensors if not t.buffer and np.ndim(t.shape)]
    old = rng.choice([size for tensor in tensors for size in tensor.shape] or [1])
    new = rng.choice([0, 0, 1, 2, old + 1])
    for tensor in tensors:
        tensor.shape = np.where(tensor.shape == old, new, tensor.shape).astype(np.int32)


def mutant(seeds, number):
    rng = random.Random(number)
    content, _ = damage.seed_for(seeds, number)
    while rng.random() < 0.85:
        model = circle.Model.ModelT.InitFromPackedBuf(content)
        fields = list(_fields(model))
        if rng.random() < 0.1:
            _resize(rng, model)
        else:
            for table, name in rng.choices(fields, k=rng.choice([1, 1, 2])):
                setattr(table, name, _change(rng, table, name))
        with contextlib.suppress(TypeError, OverflowError, struct.error):  # too wide for its field
            return packed(model)
    return damage.content(rng, content)


def run(seeds, number):
    interpreter = lw.Interpreter(model_content=mutant(seeds, number))
    entry, rng = interpreter._main, np.random.default_rng(number)
    for index, array in entry.inputs.items():
        entry.inputs[index] = guarded(rng.integers(-3, 9, array.shape).astype(array.dtype))
    entry.arguments[: len(entry.source.inputs)] = map(entry.inputs.get, entry.source.inputs)
    interpreter.get_input_details()
    interpreter.invoke()
    for details in interpreter.get_output_details():
        interpreter.get_tensor(details["index"])
