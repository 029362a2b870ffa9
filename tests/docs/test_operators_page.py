import runpy
from pathlib import Path


def test_the_page_lists_the_registry():
    script = runpy.run_path(Path(__file__).parents[2] / "scripts" / "list_operators.py")
    written = script["PAGE"].read_text("utf-8")
    assert written == script["current_page"](), "run python scripts/list_operators.py"
