"""`lanewise run`."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import BadParameter, Option

from lanewise.cli import arguments, images, inputs, output
from lanewise.dtypes import Array, from_numpy
from lanewise.errors import InvalidInputError, quote
from lanewise.session.feeds import shape_text

_MOST_VALUES = 8
_MOST_ROWS = 32


def _numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise BadParameter(f"{quote(text)} is not numbers with commas between") from None


def flattened(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """An output as arrays that a .npz file can hold. A sequence's items are numbered."""
    if isinstance(value, list):
        for number, item in enumerate(value):
            yield from flattened(f"{name}.{number}", item)
    elif value is not None:
        dtype = str if value.dtype == object else inputs.storable(from_numpy(value.dtype))
        yield name, value.astype(dtype, copy=False)


def _save(arrays: Mapping[str, Array], path: Path) -> None:
    # np.savez would take an output named "file" for its own parameter.
    with output.replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _summary(name: str, array: Array) -> dict[str, Any]:
    is_text = array.dtype.kind == "U"
    summary = {"name": name, "dtype": "string" if is_text else array.dtype.name}
    figures: dict[str, Any] = {"shape": array.shape, "first": array.flat[:_MOST_VALUES].tolist()}
    if array.size and not is_text:
        with np.errstate(all="ignore"):
            mean = array.mean(dtype=np.float64)
        figures |= {"min": array.min().item(), "mean": mean.item(), "max": array.max().item()}
    return summary | figures


def _labels(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").split("\n")]
    except UnicodeDecodeError as error:
        raise InvalidInputError(
            f"{quote(path)} must be saved as UTF-8, but byte {error.start} is not"
        ) from None


def _scores(array: Array) -> Array:
    """Rows of scores. The classes are the last axis that is longer than 1."""
    return array.reshape(-1, next((size for size in reversed(array.shape) if size > 1), 1))


def _rankings(arrays: Mapping[str, Array], k: int, labels: Path | None) -> dict[str, Any]:
    scores = {name: _scores(a) for name, a in arrays.items() if a.dtype.kind in "fiu" and a.size}
    lines = _labels(labels) if labels else []
    filled = [line for line in lines if line]
    # A blank line is a class without a name only if the count says so.
    lists = {len(names): names for names in (lines[:-1] if lines[-1:] == [""] else lines, filled)}
    fitting = {name: rows for name, rows in scores.items() if not labels or rows.shape[1] in lists}
    if labels and not fitting:
        classes = ", ".join(f"{quote(name)} has {rows.shape[1]}" for name, rows in scores.items())
        raise InvalidInputError(
            f"{quote(labels)} has {len(filled)} labels, one on each line, "
            f"but no output has that many classes: {classes}"
        )

    def best(row: Array) -> list[dict[str, Any]]:
        order = len(row) - 1 - np.argsort(row[::-1], stable=True)[::-1][:k]  # ties: lower index
        return [
            {"index": n, "score": row[n].item()} | ({"label": lists[len(row)][n]} if labels else {})
            for n in order.tolist()
        ]

    return {name: [best(row) for row in rows] for name, rows in fitting.items()}


def _text(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _show(summaries: list[dict[str, Any]]) -> None:
    rows = (
        [
            summary["name"],
            summary["dtype"] + shape_text(summary["shape"]),
            *(_text(summary.get(figure, "")) for figure in ("min", "mean", "max")),
            " ".join(map(_text, summary["first"])),
        ]
        for summary in summaries
    )
    output.show_table(["Output", "Type", ">Min", ">Mean", ">Max", "First values"], rows)
    for summary in (summary for summary in summaries if "top" in summary):
        ranked = (
            [
                row if rank == 0 else "",
                entry["index"],
                _text(entry["score"]),
                entry.get("label", ""),
            ]
            for row, entries in enumerate(summary["top"][:_MOST_ROWS])
            for rank, entry in enumerate(entries)
        )
        output.show()
        output.show_table([f">Row of {summary['name']}", ">Class", ">Score", ""], ranked)
        if len(summary["top"]) > _MOST_ROWS:
            output.show(f"... and {len(summary['top']) - _MOST_ROWS} more rows, which --json has")


def run(
    model: arguments.ModelFile,
    items: arguments.Inputs = None,
    out: Annotated[
        Path | None, Option("--out", "-o", help="Write the outputs to a .npz file.")
    ] = None,
    fetch: Annotated[
        list[str] | None, Option(metavar="NAME", help="Get this tensor instead of the outputs.")
    ] = None,
    top: Annotated[
        int, Option(min=0, metavar="K", help="Show the K best classes of each row.")
    ] = 0,
    labels: Annotated[
        Path | None, Option(help="A text file with a class name on each line. Implies --top 5.")
    ] = None,
    mean: Annotated[
        str, Option(metavar="R,G,B", help="A float image is (pixel / 255 - mean) / std.")
    ] = "0",
    std: Annotated[str, Option(metavar="R,G,B", help="See --mean.")] = "1",
    threads: arguments.Threads = 0,
    precision: arguments.Precision = "float32",
    as_json: arguments.Json = False,
) -> None:
    """Run a model on files, and show or save its outputs."""
    if out and out.suffix.lower() != ".npz":
        raise BadParameter(f"--out must end in .npz, but it is {quote(out)}")
    with output.working():
        loaded = arguments.load(model, threads, precision)
        feeds = inputs.read(loaded.model, items, images.Scaling(_numbers(mean), _numbers(std)))
        names = fetch or [port.name for port in loaded.model.graph.outputs]
        results = zip(names, loaded.run(names, feeds), strict=True)
    arrays = dict(pair for result in results for pair in flattened(*result))
    rankings = _rankings(arrays, top or 5, labels) if top or labels else {}
    if out:
        _save(arrays, out)
    summaries = [
        _summary(name, array) | ({"top": rankings[name]} if name in rankings else {})
        for name, array in arrays.items()
    ]
    if as_json:
        output.show_json({"outputs": summaries})
    else:
        _show(summaries)
