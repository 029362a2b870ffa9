"""`lanewise export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from lanewise.cli import output
from lanewise.cli.arguments import Json, ModelFile, dimension
from lanewise.export import export_model, targets


def export(
    model: ModelFile,
    target: Annotated[str, Option(help=f"One of {', '.join(targets.NAMES)}.")] = "host",
    name: Annotated[str, Option(help="Of the files, and the prefix of the C names.")] = "net",
    folder: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="Where to write.")
    ] = Path(),
    dimensions: Annotated[
        list[str] | None,
        Option("--dim", metavar="NAME=SIZE", help="Fixes a dimension, by name or as INPUT:AXIS."),
    ] = None,
    float_abi: Annotated[
        str | None, Option(help="hard, softfp or soft. By default, what is usual on the target.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compile a model to an object file with a C header, or to WebAssembly."""
    sizes = dict(map(dimension, dimensions or ()))
    with output.working("Compiling"):
        done = export_model(
            model, folder, target=target, name=name, dimensions=sizes, float_abi=float_abi
        )
    memory = {"flash": done.flash_bytes, "arena": done.arena_bytes, "stack": done.stack_bytes}
    if as_json:
        output.show_json(
            {"object": str(done.object_path), "header": str(done.header_path)}
            | {"files": [*map(str, done.paths)]}
            | {"target": target, "float_abi": done.float_abi, "compiler_flags": done.compiler_flags}
            | {f"{kind}_bytes": size for kind, size in memory.items()}
        )
        return
    output.show(f"Wrote {', '.join(map(str, done.paths))}")
    flags = f" ({done.compiler_flags})" if done.compiler_flags else ""
    output.show(f"Target {target}, float ABI {done.float_abi}{flags}")
    output.show_table(["memory", ">bytes"], [(kind, f"{n:,}") for kind, n in memory.items()])
