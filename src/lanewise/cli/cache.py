"""`lanewise cache`."""

from enum import StrEnum
from typing import Annotated

from rich.filesize import decimal
from typer import Argument

from lanewise.cache import entries, folder, trim
from lanewise.cli import arguments, output


class Action(StrEnum):
    SHOW = "show"
    CLEAR = "clear"


def cache(
    action: Annotated[Action, Argument(help="What to do.")] = Action.SHOW,
    as_json: arguments.Json = False,
) -> None:
    """Show or clear the cache of compiled code. LANEWISE_CACHE_DIR moves it."""
    found, clear = entries(), action is Action.CLEAR
    size = sum(size for _, size in found)
    if clear:
        trim(0)
    if as_json:
        figures = {"entries": len(found), "bytes": size, "cleared": clear}
        output.show_json({"folder": str(folder()), **figures})
    else:
        amount = f"{len(found)} entries ({decimal(size)})"
        output.show(f"Removed {amount} from {folder()}" if clear else f"{amount} in {folder()}")
