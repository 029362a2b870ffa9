"""`lanewise run`."""

import csv
import math
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import BadParameter, Option

from lanewise.cli import arguments, images, inputs, output, quantization
from lanewise.dtypes import Array, from_numpy
from lanewise.errors import InvalidInputError, quote
from lanewise.session.feeds import shape_text
from lanewise.session.loaded import LoadedModel

_MOST_VALUES = 8
_MOST_ROWS = 32
_LONGEST_SIDE = 1 << 13  # pixels


def _numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(","))) if text else ()
    except ValueError:
        raise BadParameter(f"{quote(text)} is not numbers with commas between") from None


def _size(text: str) -> tuple[int, int] | None:
    if not text:
        return None
    sides = [*map(int, text.split("x"))] if re.fullmatch(r"\d{1,9}(x\d{1,9})?", text) else [0]
    if not 0 < min(sides) <= max(sides) <= _LONGEST_SIDE:
        raise BadParameter(f"--size takes WIDTHxHEIGHT, to {_LONGEST_SIDE}, not {quote(text)}")
    return sides[0], sides[-1]


def _keys(value: Any) -> list[str]:
    """Those of an output that is a dict for each row."""
    is_zipped = isinstance(value, list) and value and isinstance(value[0], dict)
    return list(map(str, value[0])) if is_zipped else []


def _joined(parts: Sequence[Any]) -> Any:
    """One output of several runs, as a batch if they fit together, or else as a sequence."""
    if len(parts) == 1:
        return parts[0]
    if all(map(_keys, parts)):
        return [row for part in parts for row in part]
    if len(shapes := {getattr(part, "shape", None) for part in parts}) > 1 or None in shapes:
        return list(parts)
    return np.concatenate(parts) if parts[0].shape[:1] == (1,) else np.stack(parts)


def _outputs(loaded: LoadedModel, names: list[str], runs: list[dict[str, Any]]) -> dict[str, Any]:
    results = []
    for feeds in runs:
        loaded.state.clear()  # samples are independent of each other
        results.append(loaded.run(names, feeds))
    return dict(zip(names, map(_joined, zip(*results, strict=True)), strict=True))


def flattened(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """An output as arrays that a .npz file can hold. A sequence's items are numbered."""
    if _keys(value):
        yield name, np.array([list(row.values()) for row in value], np.float32)
    elif isinstance(value, list):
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


def _save_table(arrays: Mapping[str, Array], keys: Mapping[str, list[str]], path: Path) -> None:
    columns: list[list[Any]] = []
    for name, array in arrays.items():
        rows = np.atleast_1d(array)
        rows = rows.reshape(len(rows), math.prod(rows.shape[1:]))
        suffixes = keys.get(name) or range(rows.shape[1])
        for suffix, column in zip(suffixes, rows.T, strict=True):
            columns.append([f"{name}.{suffix}" if len(suffixes) > 1 else name, *column])
    if len(set(map(len, columns))) > 1:
        raise InvalidInputError("the outputs differ in their rows: use --fetch, or save as .npz")
    with output.replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(str, row) for row in zip(*columns, strict=True))


def _summary(name: str, stored: Array, array: Array) -> dict[str, Any]:
    is_text = array.dtype.kind == "U"
    summary = {"name": name, "dtype": "string" if is_text else stored.dtype.name}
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


def _rankings(
    arrays: Mapping[str, Array], k: int, labels: Path | None, keys: Mapping[str, list[str]]
) -> dict[str, Any]:
    scores = {name: _scores(a) for name, a in arrays.items() if a.dtype.kind in "fiu" and a.size}
    if any(a.ndim > 1 for name, a in arrays.items() if name in scores):
        # Beside rows of scores, a vector of integers is each row's label.
        scores = {n: s for n, s in scores.items() if arrays[n].ndim > 1 or s.dtype.kind == "f"}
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

    def best(row: Array, names: list[str] | None) -> list[dict[str, Any]]:
        order = len(row) - 1 - np.argsort(row[::-1], stable=True)[::-1][:k]  # ties: lower index
        return [
            {"index": n, "score": row[n].item()} | ({"label": names[n]} if names else {})
            for n in order.tolist()
        ]

    return {
        name: [best(row, lists[len(row)] if labels else keys.get(name)) for row in rows]
        for name, rows in fitting.items()
    }


def _text(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _show(summaries: list[dict[str, Any]]) -> None:
    rows = (
        [
            summary["name"],
            summary["dtype"] + shape_text(summary["shape"]) + " as real" * ("scale" in summary),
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
        Path | None, Option("--out", "-o", help="Write the outputs to a .npz or .csv file.")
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
        str, Option(metavar="R,G,B", help="An image stands for (pixel / 255 - mean) / std.")
    ] = "",
    std: Annotated[str, Option(metavar="R,G,B", help="See --mean.")] = "",
    size: Annotated[
        str, Option(metavar="WxH", help="Stretch images to this, where the model leaves it free.")
    ] = "",
    columns: Annotated[
        str, Option(metavar="A,B,C", help="The columns of a table that a matrix takes, in order.")
    ] = "",
    threads: arguments.Threads = 0,
    precision: arguments.Precision = "float32",
    as_json: arguments.Json = False,
) -> None:
    """Run a model on files, and show or save its outputs."""
    if out and out.suffix.lower() not in (".npz", ".csv"):
        raise BadParameter(f"--out must end in .npz or .csv, but it is {quote(out)}")
    preparation = images.Preparation(_numbers(mean), _numbers(std), _size(size))
    with output.working():
        loaded = arguments.load(model, threads, precision)
        runs = inputs.read(loaded.model, items, preparation, columns.split(",") if columns else ())
        results = _outputs(loaded, fetch or [p.name for p in loaded.model.graph.outputs], runs)
    keys = {name: _keys(value) for name, value in results.items()}
    arrays, real, notes = {}, {}, {}
    for result, value in results.items():
        coding = quantization.of(loaded.model, result)
        for name, array in flattened(result, value):
            is_coded = coding and array.dtype.kind in "iu"
            arrays[name], real[name] = array, coding.real(array) if coding and is_coded else array
            notes[name] = coding._asdict() if coding and is_coded else {}
            notes[name] |= {"keys": keys[result]} if keys[result] else {}
    if top or labels:
        for name, ranking in _rankings(real, top or 5, labels, keys).items():
            notes[name]["top"] = ranking
    if out and out.suffix.lower() == ".csv":
        _save_table(real, keys, out)
    elif out:
        _save(arrays, out)
    summaries = [_summary(name, array, real[name]) | notes[name] for name, array in arrays.items()]
    if as_json:
        output.show_json({"outputs": summaries})
    else:
        _show(summaries)
