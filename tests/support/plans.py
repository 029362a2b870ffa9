"""An answer does not depend on how it was planned: only rounding may differ."""

import tempfile
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np

import lanewise as lw
from lanewise.formats import files
from lanewise.runtime.settings import Settings
from lanewise.session.loaded import LoadedModel


def _declaring(model, feeds, shape_of):
    """The model with `shape_of(array)` as the declared shape of each tensor that it is fed."""
    inputs = tuple(
        replace(port, shape=shape_of(feeds[port.name]))
        if isinstance(feeds.get(port.name), np.ndarray) and not port.containers
        else port
        for port in model.graph.inputs
    )
    return replace(model, graph=replace(model.graph, inputs=inputs))


def _with_declared_sizes(model, feeds):
    return LoadedModel(_declaring(model, feeds, np.shape), Settings(specialise=False))


def _with_symbolic_sizes(model, feeds, specialise=False):
    unknown = _declaring(model, feeds, lambda array: (None,) * array.ndim)
    return LoadedModel(unknown, Settings(specialise=specialise))


def _lengths(model, feeds):
    """Lists of the (input, axis) that change together, because they share a name or a size.

    If the model leaves any size open, then only those change.
    """
    fixed, changing = {}, {}
    for port in model.graph.inputs:
        if isinstance(array := feeds.get(port.name), np.ndarray):
            for axis, size in enumerate(array.shape):
                declared = port.shape[axis] if port.shape else None
                groups = fixed if isinstance(declared, int) else changing
                groups.setdefault(declared or size, []).append((port.name, axis))
    return list((changing or fixed).values())


def _resized(feeds, axes, length):
    """The feeds with these axes cut to `length`, or repeated up to it."""
    resized = dict(feeds)
    for name, axis in axes:
        if old := resized[name].shape[axis]:
            resized[name] = resized[name].take(np.arange(length) % old, axis)
    return resized


def _answer(loaded, feeds):
    """The outputs from the first state, or the refusal."""
    loaded.state.clear()
    try:
        return loaded.run(None, feeds)
    except lw.LanewiseError as error:
        return error


def by_default(content, feeds):
    return lw.InferenceSession(content).run(None, feeds)


def declared(content, feeds):
    return _with_declared_sizes(files.load(content), feeds).run(None, feeds)


def symbolic(content, feeds):
    return _with_symbolic_sizes(files.load(content), feeds).run(None, feeds)


def specialised(content, feeds):
    return _with_symbolic_sizes(files.load(content), feeds, specialise=True).run(None, feeds)


def unoptimised(content, feeds):
    settings = Settings(optimise=False, specialise=False)
    return LoadedModel(files.load(content), settings).run(None, feeds)


def every_tensor_fetched(content, feeds):
    loaded = LoadedModel(files.load(content), Settings(specialise=False))
    outputs = [port.name for port in loaded.model.graph.outputs]
    others = [name for name in loaded.tensor_names() if name not in outputs]
    return loaded.run(outputs + others, feeds)[: len(outputs)]


def after_other_shapes(content, feeds):
    model = files.load(content)
    loaded = _with_symbolic_sizes(model, feeds)
    for axes in _lengths(model, feeds)[-3:]:
        name, axis = axes[0]
        _answer(loaded, _resized(feeds, axes, 2 * feeds[name].shape[axis] + 3))
    loaded.state.clear()
    return loaded.run(None, feeds)


def from_a_warm_cache(content, feeds):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model"  # a small model is only cached if it is a file
        path.write_bytes(content)
        LoadedModel(files.load(path), Settings(specialise=False)).run(None, feeds)
        return LoadedModel(files.load(path), Settings(specialise=False)).run(None, feeds)


WAYS = (
    declared,
    symbolic,
    specialised,
    unoptimised,
    every_tensor_fetched,
    after_other_shapes,
    from_a_warm_cache,
)


def assert_same_answer(got, wanted, tolerance, steps, what):
    """NaN and infinities must be in the same places. Sequences and optionals may nest."""
    if isinstance(got, Exception) or isinstance(wanted, Exception):
        assert type(got) is type(wanted), f"{what}: {got!r}, and otherwise {wanted!r}"
    elif isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            assert_same_answer(*pair, tolerance, steps, what)
    elif not isinstance(wanted, np.ndarray):
        assert got == wanted, what
    elif "float" in wanted.dtype.name:
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), what
        bound = tolerance and max(tolerance, float(ml_dtypes.finfo(wanted.dtype).eps))
        np.testing.assert_allclose(
            got.astype(float), wanted.astype(float), bound, bound, err_msg=what
        )
    elif steps and wanted.dtype.kind in "iu":
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), what
        np.testing.assert_allclose(got.astype(int), wanted.astype(int), 0, steps, err_msg=what)
    else:
        np.testing.assert_array_equal(got, wanted, what, strict=True)


def assert_plans_agree(content, feeds, *, tolerance=1e-5, steps=0, lengths=(), ways=WAYS):
    """Run an ONNX or TFLite model in each of the `ways`, and give its outputs by default settings.

    Floats agree within `tolerance`, absolute plus relative, and integers within `steps`. Then each
    size of the inputs in turn takes each of the `lengths`: one session with symbolic sizes must
    answer, or refuse, as new sessions with declared sizes do.
    """
    wanted = by_default(content, feeds)
    for way in ways:
        assert_same_answer(way(content, feeds), wanted, tolerance, steps, way.__name__)
    if lengths:
        model = files.load(content)
        lasting = _with_symbolic_sizes(model, feeds)
        for axes in _lengths(model, feeds):
            for length in lengths:
                other = _resized(feeds, axes, length)
                answers = (_answer(s, other) for s in (lasting, _with_declared_sizes(model, other)))
                what = f"symbolic, with {axes} of length {length}"
                assert_same_answer(*answers, tolerance, steps, what)
    return wanted
