"""Compiles a model ahead of time, to an object file for C and C++, or a module for JavaScript."""

import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lanewise.errors import InvalidInputError, quote
from lanewise.export import cmake, header, linking, objects, planning, targets, web
from lanewise.formats import files


@dataclass(frozen=True)
class ExportedModel:
    """What `export_model` wrote, and the memory that it takes on the target."""

    object_path: Path
    header_path: Path
    target: str
    float_abi: str
    compiler_flags: str  # with which GCC or Clang makes code that links with the object
    flash_bytes: int
    arena_bytes: int
    stack_bytes: int
    inputs: tuple[planning.Parameter, ...]
    outputs: tuple[planning.Parameter, ...]
    paths: tuple[Path, ...]  # of all the files


def _write(folder: Path, contents: Mapping[str, bytes]) -> None:
    """No file is replaced until all have been written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if taken := [name for name in contents if (folder / name).is_dir()]:
            raise InvalidInputError(f"cannot write {quote(folder / taken[0])}: it is a folder")
        with tempfile.TemporaryDirectory(dir=folder, prefix=".lanewise") as staging:
            for name, content in contents.items():
                Path(staging, name).write_bytes(content)
            for name in contents:
                Path(staging, name).replace(folder / name)
    except OSError as error:
        raise InvalidInputError(f"cannot write to {quote(folder)}: {error.strerror}") from None


def export_model(
    model: files.ModelSource,
    folder: str | os.PathLike[str],
    *,
    target: str = "host",
    name: str = "net",
    dimensions: Mapping[str, int] | None = None,
    float_abi: str | None = None,
) -> ExportedModel:
    """Write `name`.o, .h and .cmake into `folder`, from a model's path or bytes.

    For "wasm32" the object is `name`.wasm, and `name`.mjs loads it.
    `dimensions` fixes the symbolic dimensions of the inputs, each by its name or as "input:axis".
    `float_abi` is "hard", "softfp" or "soft"; by default, what is usual on the target.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name)):
        raise InvalidInputError(
            f"the name must be a letter and up to 99 letters, digits or _, but it is {quote(name)}"
        )
    platform, float_abi = targets.find(target, float_abi)
    planned = planning.plan(files.load(model), platform.target, dimensions or {})
    linked = linking.link(planned, name, platform.target)
    compiled = objects.compile_module(linked.text, platform.target)
    flags = f" Compile its callers with {platform.flags}." if platform.flags else ""
    summary = f"Target: {target}, float ABI {float_abi}.{flags}"
    if platform.target.is_webassembly:
        code = web.module(planned, linked, compiled, name)
        contents = {f"{name}.wasm": code, f"{name}.mjs": web.loader(name)}
    else:
        contents = {f"{name}.o": compiled.code}
    file = next(iter(contents))
    text = header.header(planned, linked, name, summary, compiled.stack_bytes)
    contents[f"{name}.h"] = text.encode("ascii")
    contents[f"{name}.cmake"] = cmake.cmake(name, file, summary, platform.flags).encode("ascii")
    folder = Path(folder)
    _write(folder, contents)
    return ExportedModel(
        folder / file,
        folder / f"{name}.h",
        target,
        float_abi,
        platform.flags,
        compiled.flash_bytes,
        linked.arena_bytes,
        compiled.stack_bytes,
        planned.inputs,
        planned.outputs,
        tuple(folder / file for file in contents),
    )
