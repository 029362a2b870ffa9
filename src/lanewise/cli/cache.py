"""`lanewise cache`."""

import re
from enum import StrEnum
from typing import Annotated

from rich.filesize import decimal
from typer import Argument

from lanewise.cache import folder
from lanewise.cli import arguments, output

# LANEWISE_CACHE_DIR may name a folder that holds other things too.
_ENTRY = re.compile(r"[0-9a-f]{32}")


class Action(StrEnum):
    SHOW = "show"
    CLEAR = "clear"


def cache(
    action: Annotated[Action, Argument(help="What to do.")] = Action.SHOW,
    as_json: arguments.Json = False,
) -> None:
    """Show or clear the cache of compiled code. LANEWISE_CACHE_DIR moves it."""
    entries = [
        path for path in folder().glob("*") if _ENTRY.fullmatch(path.name) and path.is_file()
    ]
    size, clear = sum(path.stat().st_size for path in entries), action is Action.CLEAR
    for path in entries if clear else ():
        path.unlink(missing_ok=True)
    if as_json:
        figures = {"entries": len(entries), "bytes": size, "cleared": clear}
        output.show_json({"folder": str(folder()), **figures})
    else:
        amount = f"{len(entries)} entries ({decimal(size)})"
        output.show(f"Removed {amount} from {folder()}" if clear else f"{amount} in {folder()}")
