"""`lanewise prepare`."""

import dataclasses
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import lanewise
from lanewise.cli import output
from lanewise.cli.arguments import Json, dimension
from lanewise.errors import printable
from lanewise.jit.targets import LEVELS, PROCESSORS

_CPUS = ", ".join([*LEVELS, *PROCESSORS])


def prepare(
    models: Annotated[
        list[Path], Argument(metavar="MODEL...", help="ONNX, TFLite or Circle files.")
    ],
    folder: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write.")],
    cpus: Annotated[
        list[str] | None,
        Option("--cpu", metavar="LEVEL", help=f"native (the default), {_CPUS}. Repeatable."),
    ] = None,
    dimensions: Annotated[
        list[str] | None,
        Option(
            "--dim",
            metavar="NAME=SIZE",
            help="The usual size of a dimension, by name or as INPUT:AXIS. Others are covered too.",
        ),
    ] = None,
    exact: Annotated[
        bool, Option("--exact", help="Leave out other sizes of the dimensions that are given.")
    ] = False,
    precisions: Annotated[
        list[str] | None,
        Option("--precision", metavar="NAME", help="float32 (the default) or fast. Repeatable."),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="Tensors that a call fetches, if not the model's outputs."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Compile models ahead of time, into a cache folder that any user can serve them from."""
    choices: dict[str, Any] = {
        "cpus": cpus or "native",
        "precisions": precisions or "float32",
        "dimensions": dict(map(dimension, dimensions or ())),
        "exact": exact,
        "outputs": [names.split(",") for names in outputs or ()],
    }
    with warnings.catch_warnings(record=True) as caught:
        done = lanewise.prepare(models, folder, **choices)
    notes = [str(each.message) for each in caught]
    notes += dict.fromkeys(f"{each.model}: {gap}" for each in done for gap in each.gaps)
    if hasattr(os, "geteuid") and os.geteuid():
        notes.append(f"other users will only trust these entries after: chown -R root {folder}")
    for note in notes:
        print(f"note: {printable(note)}", file=sys.stderr)
    if as_json:
        builds = [dataclasses.asdict(each) | {"model": str(each.model)} for each in done]
        output.show_json({"folder": str(folder), "prepared": builds})
        return
    output.show_table(
        ["model", "cpu", "precision", ">programs", ">kernels", ">seconds"],
        [(e.model, e.cpu, e.precision, e.programs, e.kernels, f"{e.seconds:.1f}") for e in done],
    )
    output.show(f"Serve with LANEWISE_CACHE_DIR={folder.absolute()}")
