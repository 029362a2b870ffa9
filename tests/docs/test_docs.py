"""The manual's Python runs, each page's blocks in order, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)])
def test_the_code_runs(page, tmp_path):
    (script := tmp_path / "page.py").write_text("\n".join(code_of(page)), "utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def prose_of(path):
    return re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.S)


def anchors_of(path):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`.*?`", "", prose_of(PAGES[page]), flags=re.S)
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
        target = PAGES[page].parent / (file or page)
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
