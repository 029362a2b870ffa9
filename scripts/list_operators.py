"""Rewrites the last section of docs/operators.md from the operator registry."""

import textwrap
from collections import defaultdict
from pathlib import Path

from onnx import defs

from lanewise.ops import registry

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
HEADING = "## All operators\n"


def current_page() -> str:
    domains = defaultdict(list)
    supported = {*registry.operators(), *registry.CONTROL_FLOW, "Constant"}
    for name in sorted(supported):
        domain, _, operator = name.rpartition(".")
        domains[domain or "ai.onnx"].append(operator)
    standard = {schema.name for schema in defs.get_all_schemas() if not schema.domain}
    lists = {f"`{domain}`": domains[domain] for domain in sorted(domains)}
    lists["Missing from `ai.onnx`"] = sorted(standard - supported)
    sections = [
        f"### {title} ({len(names)})\n\n{textwrap.fill(', '.join(names), 100)}\n"
        for title, names in lists.items()
        if names
    ]
    note = "\n`python scripts/list_operators.py` writes this section from the registry.\n\n"
    return PAGE.read_text("utf-8").partition(HEADING)[0] + HEADING + note + "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
