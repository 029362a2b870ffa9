"""What `lanewise prepare` leaves beside its programs: the builds that it has made of each model."""

import sys
from typing import NamedTuple

import numpy as np

from lanewise import cache
from lanewise.jit import llvm
from lanewise.jit.targets import Target, host
from lanewise.model import serialise

# The same in every version, so that one can tell that another has prepared a folder.
STAMP = cache.digest("a prepared folder")


class Group(NamedTuple):
    """Constants that the same programs use. Processes share them as one block, in this order."""

    entry: str  # stands for the block, and has a copy of its small constants
    keys: tuple[str, ...]


class Build(NamedTuple):
    cpu: str  # as the user named it
    target: Target
    precision: str
    groups: tuple[Group, ...]


_RECORDS = Build, Group, Target


def key_of(model_key: str) -> str:
    return cache.digest("builds", model_key, llvm.RECIPE)


def builds(model_key: str) -> list[Build]:
    content = cache.read(key_of(model_key))
    return serialise.decode(content, _RECORDS, NotImplemented) if content else []


def can_run(target: Target) -> bool:
    return target.triple == host().triple and target.features <= host().features


def best(model_key: str, precision: str) -> Build | None:
    """The widest vectors come first, then kernels cut for this processor, then more features."""

    def merit(build: Build) -> tuple[int, ...]:
        its, own = build.target, host()
        return its.vector_bytes, its == own, its.tuning == own.tuning, len(its.features)

    fitting = (b for b in builds(model_key) if b.precision == precision and can_run(b.target))
    return max(fitting, key=merit, default=None)


def versions() -> bytes:
    """All that must be the same where a folder is prepared and where it serves."""
    source = cache.digest(cache.source_digest(), llvm.RECIPE)[:8]
    python = sys.version.partition(" [")[0]
    return f"Python {python}, NumPy {np.__version__}, llvmlite {llvm.RECIPE[0]}, {source}".encode()


def add(model_key: str, new: Build) -> None:
    """It replaces an earlier one for the same processor and precision."""
    every = {(build.target, build.precision): build for build in (*builds(model_key), new)}
    cache.write(key_of(model_key), serialise.encode([*every.values()], _RECORDS, NotImplemented))
    cache.write(STAMP, versions())
