"""What the verbs print and write."""

import json
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn
from rich.table import Table

from lanewise.errors import printable
from lanewise.session.feeds import shape_text


def _console() -> Console:
    """Names from a model are never markup, and output to a pipe is never wrapped."""
    width = None if Console().is_terminal else 10_000
    return Console(markup=False, emoji=False, highlight=False, width=width)


def show(item: str | Table = "") -> None:
    _console().print(printable(item) if isinstance(item, str) else item)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with > is for a column of figures."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        name = printable(heading.removeprefix(">"))
        table.add_column(name, justify="right" if heading[:1] == ">" else "left", overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    show(table)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become strings."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def show_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(_strict(report), indent=2))


def shapes_of(feeds: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(value.shape) for name, value in feeds.items() if hasattr(value, "shape")}


def shapes_text(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {shape_text(shape)}" for name, shape in shapes.items()) or "no input"


def progress() -> Progress:
    """Shown on a terminal only, and gone afterwards."""
    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def working(description: str = "Compiling and running") -> Iterator[None]:
    with progress() as bar:
        bar.add_task(description, total=None)
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to. It becomes `path` only if the block succeeds."""
    try:
        with tempfile.TemporaryDirectory(dir=path.resolve().parent, prefix=".lanewise") as folder:
            yield Path(folder) / path.name
            (Path(folder) / path.name).replace(path.resolve())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
