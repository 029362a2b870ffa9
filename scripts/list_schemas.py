"""Rewrites the ONNX reader's table of schemas from the installed onnx package."""

from pathlib import Path

from onnx import defs

from lanewise.formats.onnx import schemas
from lanewise.formats.onnx.opsets import NEWEST_OPSET, OLDEST_OPSET

HEAD = '''"""What the standard's schemas allow, written by `python scripts/list_schemas.py`.

A line has an operator, the opset from which it holds, the counts of inputs and of outputs, and the
attributes. `onnx.defs` has the same facts, but is slow to import.
"""

# ruff: noqa: E501
'''


def _count(least: int, most: int) -> str:
    return str(least) if least == most else f"{least}-{'' if most == 2**31 - 1 else most}"


def current_table() -> str:
    lines, before = [], None
    every = (s for s in defs.get_all_schemas_with_history() if s.since_version <= NEWEST_OPSET)
    for schema in sorted(every, key=lambda s: (s.domain, s.name, s.since_version)):
        name = f"{schema.domain}.{schema.name}".lstrip(".")
        facts = [
            _count(schema.min_input, schema.max_input),
            _count(schema.min_output, schema.max_output),
            *(f"{key}:{value.type.name}" for key, value in sorted(schema.attributes.items())),
        ]
        # Older versions are refused unless they are the same version as the oldest supported.
        if (name, facts) != before or schema.since_version <= OLDEST_OPSET:
            lines.append(" ".join([name, str(schema.since_version), *facts]))
        before = name, facts
    return "\n".join(lines)


if __name__ == "__main__":
    Path(schemas.__file__).write_text(f'{HEAD}TABLE = """\\\n{current_table()}"""\n', "utf-8")
