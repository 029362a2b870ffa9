"""The `lanewise` command."""

import io
import sys
from typing import Annotated, NoReturn

import typer

import lanewise
from lanewise.cli import bench, cache, compare, demo, export, inspect, prepare, profile, run
from lanewise.errors import LanewiseError, printable, quote

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for verb in (
    demo.demo,
    run.run,
    inspect.inspect,
    bench.bench,
    profile.profile,
    compare.compare,
    prepare.prepare,
    export.export,
    cache.cache,
):
    app.command()(verb)


@app.callback(invoke_without_command=True)
def _without_verb(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Runs ONNX, TFLite and Circle models on this machine's processor."""
    if version or context.invoked_subcommand is None:
        print(f"lanewise {lanewise.__version__}" if version else context.get_help())
        raise typer.Exit


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(status)


def main(arguments: list[str] | None = None) -> NoReturn:
    """Exits with 0, or with 1 after an error, 2 after a wrong usage and 3 if `compare` differs."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may not fit the encoding
    try:
        status = app(arguments, prog_name="lanewise", standalone_mode=False)
    except typer.TyperException as error:
        _fail(f"{' '.join(error.format_message().split())} (see --help)", 2)
    except (LanewiseError, MemoryError) as error:
        _fail(str(error) or "out of memory", 1)
    except OSError as error:
        _fail(f"{quote(error.filename)}: {error.strerror}" if error.filename else str(error), 1)
    sys.exit(status)
