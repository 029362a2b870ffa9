"""Writes all the programs of one model, for one processor and precision, to the cache."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from lanewise import cache
from lanewise.compiler.program import Block, Program
from lanewise.errors import InvalidModelError, UnsupportedError
from lanewise.jit import compiler, helpers
from lanewise.jit.targets import Target
from lanewise.model import strings
from lanewise.model.constants import Constant
from lanewise.model.graph import Graph, Model, Port
from lanewise.preparing.explore import Explorer
from lanewise.preparing.inputs import OpenSizes
from lanewise.runtime.function import planning
from lanewise.runtime.plan_cache import GraphKeys, PlanCache
from lanewise.runtime.prepared import Group
from lanewise.runtime.resources import Resources
from lanewise.runtime.settings import Settings
from lanewise.runtime.shared_memory import HUGE_PAGE
from lanewise.runtime.weights import store_group

_LEAST_SHARED_BYTES = HUGE_PAGE // 2  # a smaller block is not worth two descriptors


class Builder:
    """`later` takes the kernels, which compile while the next program is planned."""

    def __init__(
        self,
        model: Model,
        target: Target,
        precision: str,
        later: helpers.Later,
        advanced: Callable[[float], None],
    ) -> None:
        self._resources = Resources(model, Settings(precision=precision), target)
        if not self._resources.key:
            raise UnsupportedError("its plans cannot be stored: your own code may shape them")
        self._later, self._advanced = later, advanced
        self._users: dict[Constant, list[int]] = {}  # the numbers of the programs that read each
        self.kernels: set[str] = set()
        self.programs, self.gaps = 0, dict[str, None]()

    def _store(self, program: Program) -> None:
        new = [value for _, value in program.constants if value not in self._users]
        planning(self._resources.settings, lambda: self._resources.weights.store(new))
        for source in helpers.with_parts(program.kernels):
            if (key := compiler.key_of(source)) not in self.kernels:
                self.kernels.add(key)
                self._later(functools.partial(compiler.object_code, source))
        for _, value in program.constants:
            self._users.setdefault(value, []).append(self.programs)
        self.programs += 1

    def add(
        self, graph: Graph, variants: Iterable[Sequence[Port]], dimensions: Mapping[str, int]
    ) -> None:
        """Each variant declares the graph's inputs in its own way, the narrowest first."""
        lines: dict[Block, list[bytes]] = defaultdict(list)
        keys, answers, error = GraphKeys(graph), False, None
        for ports in variants:
            declared = replace(graph, inputs=tuple(ports))
            own_keys = GraphKeys(declared)

            def found(block: Block, program: Program) -> None:
                self._store(program)
                if (plans := PlanCache(self._resources, own_keys, block)).can_store(program):
                    lines[block].append(plans.write(program))
                else:
                    self.gaps[f"each process plans the part before {program.ending.label}"] = None

            explorer = Explorer(declared, self._resources, found, self._advanced)
            texts = self._resources.model.strings
            with strings.table({} if texts is None else texts):
                explorer.explore(OpenSizes(ports, dimensions))
            self.gaps |= explorer.gaps
            answers, error = answers or explorer.answered is not None, explorer.first_error or error
        if not answers and (error or not self.gaps):
            raise error or InvalidModelError("no run of it comes to an end")
        for block, listed in lines.items():
            PlanCache(self._resources, keys, block).list_as_prepared(listed)

    def groups(self) -> tuple[Group, ...]:
        """Whichever program a process needs first, it then makes the same blocks as the others."""
        by_users: dict[tuple[int, ...], list[Constant]] = defaultdict(list)
        for value, users in self._users.items():
            by_users[tuple(users)].append(value)
        groups = []
        for values in by_users.values():
            if sum(value.nbytes for value in values) >= _LEAST_SHARED_BYTES:
                keys = tuple(value.key for value in values)
                groups.append(Group(cache.digest("block", self._resources.model.key, keys), keys))
                store_group(groups[-1].entry, values)
        return tuple(groups)
