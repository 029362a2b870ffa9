"""Compiles models ahead of time, into a cache folder that any user can serve them from."""

import contextlib
import functools
import itertools
import os
import stat
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from lanewise import cache
from lanewise.errors import (
    InvalidInputError,
    LanewiseError,
    UnsupportedError,
    listed,
    printable,
    quote,
)
from lanewise.formats import files
from lanewise.jit import compiler, float_modes, helpers, llvm, pool, stacks, targets
from lanewise.jit.targets import Target
from lanewise.model.graph import Graph, Model, Port
from lanewise.preparing import inputs
from lanewise.preparing.building import Builder
from lanewise.runtime import block_loop, copying, journal, native, prepared
from lanewise.runtime.settings import Precision, checked_precision
from lanewise.session import maps
from lanewise.session.outputs import Outputs

NATIVE = "native"
_RUNTIME = (
    *pool.TRACES,
    float_modes.trace_swap,
    native.trace,
    block_loop.trace,
    journal.trace,
    copying.trace,
)
_OPEN_FOLDER = 0o755
_LARGEST_DIMENSION = 1 << 31

Source = str | os.PathLike[str]


@dataclass(frozen=True)
class Prepared:
    """One model for one processor and precision. `gaps` say which calls will still compile."""

    model: Path
    cpu: str
    precision: str
    programs: int
    kernels: int
    seconds: float
    gaps: tuple[str, ...]


class _Entry(NamedTuple):
    """An ONNX model, or a subgraph of a TFLite one that can be invoked."""

    model: Model
    shapes: Mapping[str, Sequence[int]]  # that an interpreter starts with


def _as_list(given: Any) -> list[Any]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    return [*dict.fromkeys(given)] if is_several else [given]


def _path(given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InvalidInputError(f"prepare takes paths, not {type(given).__name__}")
    return Path(given)


def _target(cpu: str) -> Target:
    target = targets.host() if cpu == NATIVE else targets.named(cpu)
    if target.triple.partition("-")[0] != targets.host().triple.partition("-")[0]:
        raise UnsupportedError(
            f"{quote(cpu)} needs a Python of its architecture: prepare in the image that serves"
        )
    return target


def _make_folder(folder: Path) -> None:
    """It is only opened to others if that exposes nothing: its entries' own modes guard them."""
    if not folder.parent.exists():
        _make_folder(folder.parent)
    folder.mkdir(exist_ok=True)
    status = folder.stat()
    is_ours = sys.platform != "win32" and status.st_uid == os.geteuid()
    if is_ours and all(map(cache.is_private_entry, folder.iterdir())):
        folder.chmod(stat.S_IMODE(status.st_mode) | _OPEN_FOLDER)


def _warn_if_unusable(folder: Path) -> None:
    if sys.platform == "win32":
        return
    if not folder.stat().st_mode & stat.S_IXOTH and not folder.stat().st_mode & stat.S_IXGRP:
        message = "was left private, since it already held files: other users cannot serve from it"
        warnings.warn(f"{quote(folder)} {message}", stacklevel=3)


def _entries(path: Path) -> list[_Entry]:
    model = files.load(path)
    if not model.key:
        raise InvalidInputError("its files changed while they were being read")
    if "format" not in model.metadata:
        for output in Outputs(model, path).described():
            repr(output)  # what the file leaves out of its outputs' shapes is slow to infer
        return [_Entry(model, {})]
    opened = files.Flatbuffer(*files.content_of(path))
    others = {signature.subgraph for signature in opened.file.signatures.values()} - {0}
    models = model, *map(opened.model, sorted(others))
    return [_Entry(each, each.metadata.get("shapes", {})) for each in models]


def _check_names(
    entries: Sequence[_Entry], dimensions: Mapping[str, int], outputs: Sequence[Sequence[str]]
) -> None:
    axes = [
        port.axis_names(axis)
        for entry in entries
        for port in (inputs.ranked(port, dimensions) for port in entry.model.graph.inputs)
        for axis, size in enumerate(port.shape or ())
        if entry.shapes or not isinstance(size, int)  # an interpreter can resize any axis
    ]
    for name, size in dimensions.items():
        if not isinstance(size, Integral) or not 0 <= size < _LARGEST_DIMENSION:
            raise InvalidInputError(f"dimension {quote(name)} must be a size, but it is {size!r}")
        if not any(name in names for names in axes):
            known = listed(dict.fromkeys(names[-1] for names in axes))
            raise InvalidInputError(f"there is no dimension {quote(name)}; there are {known}")
    for names in outputs:
        if not any(_fetched(entry.model, names) for entry in entries):
            raise InvalidInputError(f"no model has the tensors {listed(names)}")


def _fetched(model: Model, names: Sequence[str]) -> tuple[Port, ...]:
    """Nothing, unless the model has them all."""
    ports = {name: Port(name) for node in model.graph.nodes for name in node.outputs}
    ports |= {port.name: port for port in model.graph.outputs}
    return tuple(ports[name] for name in names) if ports.keys() >= set(names) else ()


class _Wishes(NamedTuple):
    dimensions: Mapping[str, int]
    exact: bool
    outputs: Sequence[Sequence[str]]


def _add(builder: Builder, entry: _Entry, wishes: _Wishes, graph: Graph) -> None:
    """Sizes that are known give faster kernels, so those come before the programs for any size."""
    sizes = wishes.dimensions
    declared = tuple(inputs.checked(port, sizes) for port in graph.inputs)
    started = tuple(inputs.fixed(port, {}, entry.shapes.get(port.name, ())) for port in declared)
    given = tuple(inputs.fixed(port, sizes) for port in started)
    is_static = all(isinstance(size, int) for port in given for size in port.shape or ())
    rest = (
        [tuple(inputs.fixed(p, sizes) for p in declared)] if wishes.exact else [started, declared]
    )
    builder.add(graph, dict.fromkeys([*[given] * is_static, *rest]), sizes)


def _without_maps(graph: Graph) -> Graph:
    """The graph that a session runs for this one."""
    found: list[Graph] = []

    def note(inner: Graph) -> maps.Call:
        found.append(inner)
        return list

    maps.with_maps(graph, 0, note)
    return found[0]


def _build(
    entry: _Entry, cpu: str, precision: str, wishes: _Wishes, advanced: Callable[[float], None]
) -> Builder:
    model, target = entry.model, _target(cpu)
    fetches = model.graph.outputs, *(_fetched(model, names) for names in wishes.outputs)
    with helpers.sharing() as later:
        builder = Builder(model, target, precision, later, advanced)
        for fetched in dict.fromkeys(filter(None, fetches)):
            graph = model.stepping(model.graph.inputs, fetched)
            _add(builder, entry, wishes, _without_maps(graph))
    prepared.add(model.key, prepared.Build(cpu, target, precision, builder.groups()))
    return builder


@contextlib.contextmanager
def _about(path: Path) -> Iterator[None]:
    try:
        yield
    except LanewiseError as error:
        raise type(error)(f"{quote(path)}: {error}") from None


def prepare(
    models: Source | Sequence[Source],
    folder: Source,
    *,
    cpus: str | Sequence[str] = NATIVE,
    dimensions: Mapping[str, int] | None = None,
    exact: bool = False,
    precisions: Precision | Sequence[Precision] = "float32",
    outputs: Sequence[Sequence[str]] = (),
    progress: bool = True,
) -> list[Prepared]:
    """Compile every class of shapes and every branch of these models into `folder`.

    With `LANEWISE_CACHE_DIR` naming that folder, no call needs to compile. `dimensions` are the
    usual sizes, by name or as "input:axis", which the kernels are cut for; with `exact`, no other
    value of them is prepared. `outputs` are further lists of tensors to fetch. The progress bar is
    only shown on a terminal.
    """
    paths = [*map(_path, _as_list(models))]
    wishes = _Wishes(dict(dimensions or {}), exact, [*map(_as_list, outputs)])
    wanted = [*itertools.product(_as_list(cpus) or [NATIVE], _as_list(precisions))]
    for cpu, precision in wanted:
        _target(cpu), checked_precision(precision)
    if not paths:
        raise InvalidInputError("there is no model to prepare")
    _make_folder(home := _path(folder).absolute())
    console, done = Console(stderr=True), list[Prepared]()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    is_hidden = not (progress and console.is_terminal)
    with (
        cache.preparing(home),
        Progress(*columns, console=console, transient=True, disable=is_hidden) as bar,
    ):
        task = bar.add_task("Reading", total=len(paths) * len(wanted))
        opened = {}
        for path in paths:
            with _about(path):
                opened[path] = _entries(path)
        _check_names([*itertools.chain(*opened.values())], wishes.dimensions, wishes.outputs)
        llvm.host()  # leaves the description of this kind of machine
        for trace in _RUNTIME:
            stacks.with_large_stack(functools.partial(compiler.stored_fixed, trace))

        def advanced(share: float) -> None:
            bar.update(task, completed=max(bar.tasks[0].completed, len(done) + share))

        for path, (cpu, precision) in itertools.product(paths, wanted):
            bar.update(task, description=printable(f"{path.name} for {cpu}"), completed=len(done))
            began = time.perf_counter()
            with _about(path):
                built = [_build(e, cpu, precision, wishes, advanced) for e in opened[path]]
            counts = sum(b.programs for b in built), sum(len(b.kernels) for b in built)
            gaps = tuple(dict.fromkeys(gap for builder in built for gap in builder.gaps))
            done.append(Prepared(path, cpu, precision, *counts, time.perf_counter() - began, gaps))
    _warn_if_unusable(home)
    return done
