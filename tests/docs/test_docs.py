"""The manual's Python runs, each page's blocks in order, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)])
def test_the_code_runs(page, tmp_path):
    (script := tmp_path / "page.py").write_text("\n".join(code_of(page)), "utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", PAGES[page].read_text("utf-8"), flags=re.S)
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []
