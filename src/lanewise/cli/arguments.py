"""The arguments that several verbs take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lanewise.errors import InvalidInputError, quote
from lanewise.formats import files
from lanewise.runtime import settings
from lanewise.session.loaded import LoadedModel

ModelFile = Annotated[Path, Argument(metavar="MODEL", help="An ONNX, TFLite or Circle file.")]
Inputs = Annotated[
    list[str] | None,
    Argument(
        metavar="NAME=FILE",
        help="A .npy, .npz, ONNX .pb, CSV, Parquet or image file, "
        "or a value as in rate=16000 or k=[3]. "
        "Without NAME, a file goes by the names in it, or to the first input that is left.",
    ),
]
Dimensions = Annotated[
    list[str] | None,
    Option(
        "--dim",
        metavar="NAME=SIZE",
        help="A symbolic dimension of generated inputs, by its name or as INPUT:AXIS. "
        "By default a first axis has length 1, and any other 32.",
    ),
]
Threads = Annotated[int, Option("--threads", "-t", min=0, help="0 takes all that are available.")]
Precision = Annotated[
    settings.Precision, Option(help="With fast, products are only as accurate as in float16.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def dimension(item: str) -> tuple[str, int]:
    name, _, size = item.rpartition("=")
    if not (name and size.isdecimal() and len(size) < 20):
        raise InvalidInputError(f"--dim takes NAME=SIZE, but got {quote(item)}")
    return name, int(size)


def load(path: Path, threads: int, precision: str = "float32") -> LoadedModel:
    return LoadedModel(files.load(path), settings.Settings(threads, precision=precision))
