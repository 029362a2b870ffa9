"""Lets programs that were written for onnxruntime or LiteRT run on Lanewise, unchanged."""

import functools
import importlib
import importlib.util
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import fields
from enum import IntEnum
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from lanewise import interpreter, session
from lanewise.errors import (
    InvalidInputError,
    InvalidModelError,
    LanewiseError,
    UnsupportedError,
)
from lanewise.session.environment import ONNXRUNTIME_VERSION

_EXCEPTIONS = {
    **dict.fromkeys(("Fail", "RuntimeException", "EngineError", "EPFail"), LanewiseError),
    **dict.fromkeys(
        ("InvalidGraph", "InvalidProtobuf", "NoSuchFile", "NoModel"), InvalidModelError
    ),
    "InvalidArgument": InvalidInputError,
    "NotImplemented": UnsupportedError,
}
_NATIVE = "onnxruntime.capi._pybind_state", "onnxruntime.capi.onnxruntime_pybind11_state"

_originals: dict[str, ModuleType] = {}  # the installed modules that ours have displaced
_importing_originals = threading.RLock()


def _onnxruntime_modules() -> dict[str, dict[str, Any]]:
    """Each module's contents, parents first."""
    names = {name: getattr(session, name) for name in session.__all__}
    names["SessionIOBinding"] = session.IOBinding
    return {
        "onnxruntime": names | {"__version__": ONNXRUNTIME_VERSION},
        "onnxruntime.capi": {},
        **dict.fromkeys(_NATIVE, names | _EXCEPTIONS),
        "onnxruntime.capi.onnxruntime_inference_collection": names,
    }


def _original(name: str) -> ModuleType:
    """A module of the installed onnxruntime, which is first imported when a tool needs it."""
    with _importing_originals:
        if name not in _originals:
            # It imports its own parts by the names that ours have taken.
            ours = {n: sys.modules.pop(n) for n in _onnxruntime_modules()}
            try:
                importlib.import_module("onnxruntime")
                _originals.update({n: sys.modules[n] for n in ours})
            finally:
                sys.modules.update(ours)
        return _originals[name]


def _native_tool(module: str, name: str) -> Any:
    """What onnxruntime's tools take from its native module, such as the 4-bit quantizers."""
    if name.startswith("_"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(_original(module), name)


def _write_optimized(
    source: Any, options: session.SessionOptions, tuning: Mapping[str, object]
) -> None:
    """onnxruntime's tools make a session only to get this file from its optimizer."""
    original = _original("onnxruntime")
    theirs = original.SessionOptions()
    for name in (field.name for field in fields(options) if hasattr(theirs, field.name)):
        value = getattr(options, name)
        kind = type(getattr(theirs, name))
        setattr(theirs, name, kind(value.value) if isinstance(value, IntEnum) else value)
    theirs.enable_profiling = False
    for key, value in options._entries.items():
        theirs.add_session_config_entry(key, value)
    for name, size in options._dimensions.items():
        theirs.add_free_dimension_override_by_name(name, size)
    for name, size in options._denotations.items():
        theirs.add_free_dimension_override_by_denotation(name, size)
    wrap = original.OrtValue.ortvalue_from_numpy
    shared = {name: wrap(array) for name, array in options._initializers.items()}
    external = {name: wrap(array) for name, array in options._external_initializers.items()}
    for name, value in shared.items():
        theirs.add_initializer(name, value)
    if external:
        theirs.add_external_initializers([*external], [*external.values()])
    if data := options._data_files:
        contents = [*data.values()]
        theirs.add_external_initializers_from_files_in_memory(
            [*data], contents, [*map(len, contents)]
        )
    original.InferenceSession(source, theirs, session.get_available_providers(), **tuning)


def _declare_distribution() -> None:
    """Clients ask `importlib.metadata` whether onnxruntime is there, and for its version."""
    from importlib import metadata  # slow to import

    class Distribution(metadata.Distribution):
        def read_text(self, filename: str) -> str | None:
            text = f"Name: onnxruntime\nVersion: {ONNXRUNTIME_VERSION}\n"
            return text if filename == "METADATA" else None

        def locate_file(self, path: Any) -> Any:
            return Path(__file__).parent / path

    class Finder(metadata.DistributionFinder):
        def find_spec(self, *arguments: object) -> None:
            return None

        def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
            if context and context.name == "onnxruntime":
                yield Distribution()

    sys.meta_path.append(Finder())


def _add(name: str, contents: Mapping[str, Any], folders: list[str] | None = None) -> ModuleType:
    """With `folders` it is a package, whose other modules are found in them."""
    spec = ModuleSpec(name, None, origin=__file__)
    spec.submodule_search_locations = folders
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    file = str(Path(folders[0], "__init__.py")) if folders else __file__
    vars(module).update(contents, __file__=file, __lanewise__=True)
    for other, loaded in sys.modules.copy().items():  # imported before `install`
        if other.rpartition(".")[0] == name:
            setattr(module, other.rpartition(".")[2], loaded)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module


def _replace_onnxruntime() -> None:
    modules = _onnxruntime_modules()
    _originals.update({n: found for n in modules if (found := sys.modules.pop(n, None))})
    installed = importlib.util.find_spec("onnxruntime")
    folders = list(installed.submodule_search_locations or ()) if installed else []
    packages = {"onnxruntime": folders, "onnxruntime.capi": [str(Path(f, "capi")) for f in folders]}
    for name, contents in modules.items():
        module = _add(name, contents, packages.get(name))
        if installed and name in _NATIVE:
            vars(module)["__getattr__"] = functools.partial(_native_tool, name)
    if installed:
        session.InferenceSession._write_optimized = staticmethod(_write_optimized)  # type: ignore[method-assign]
    else:
        _declare_distribution()


def _replace_interpreter(package: str) -> None:
    """The rest of an installed package stays as it is, and starts when something uses it."""
    if sys.modules.get(package) is None:
        spec = importlib.util.find_spec(package)
        if spec and spec.origin and spec.loader:
            spec.loader = importlib.util.LazyLoader(spec.loader)
            sys.modules[package] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[package])
        else:
            _add(package, {}, [])
    names = "Interpreter InterpreterWithCustomOps OpResolverType SignatureRunner load_delegate"
    contents = {name: getattr(interpreter, name) for name in names.split()}
    _add(f"{package}.interpreter", contents | {"Delegate": interpreter.load_delegate})


def install() -> None:
    """From now on in this process, importing onnxruntime or LiteRT's interpreter gives Lanewise.

    Those packages need not be installed, and nothing changes on disk. If they are, their tools
    go on working.
    """
    if hasattr(sys.modules.get("onnxruntime"), "__lanewise__"):
        return
    litert = "ai_edge_litert", "tflite_runtime"
    replaced = *(f"{package}.interpreter" for package in litert), "onnxruntime"
    if early := [name.partition(".")[0] for name in replaced if sys.modules.get(name) is not None]:
        message = f"code that has already imported {' or '.join(early)} goes on using it"
        warnings.warn(f"{message}; call lanewise.dropin.install() earlier", stacklevel=2)
    _replace_onnxruntime()
    for package in litert:
        _replace_interpreter(package)
