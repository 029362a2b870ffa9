"""Gives the compiler what it needs of the runtime, and compiles plain functions of tensors."""

import functools
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

from lanewise.compiler.planner import Planner
from lanewise.compiler.program import Program
from lanewise.dtypes import Array
from lanewise.graph.tensor import Tensor
from lanewise.jit.targets import Target
from lanewise.model.constants import Constant
from lanewise.runtime import linking
from lanewise.runtime.function import Function
from lanewise.runtime.settings import Settings


def _run(threads: int, program: Program, memory_limit: int) -> list[Array]:
    return Function(lambda: linking.link(program), Settings(threads, memory_limit)).call()


def new_planner(
    settings: Settings, derived: MutableMapping[str, Constant], target: Target | None = None
) -> Planner:
    run = functools.partial(_run, settings.threads)
    planner = Planner(run, derived, settings.memory_limit, target)
    planner.plan.optimise, planner.plan.precision = settings.optimise, settings.precision
    return planner


def compiled(
    body: Callable[..., Tensor | Sequence[Tensor]], settings: Settings, label: str = ""
) -> Function:
    """A function of tensors as a function of arrays and Python numbers. All sizes are symbolic."""
    constants: dict[str, Constant] = {}

    def plan(*arguments: Any) -> linking.Linked:
        planner = new_planner(settings, constants)
        with planner.plan.active():
            planner.plan.label, planner.plan.specialise = label, settings.specialise is not False
            results = body(*map(planner.input, arguments))
            program = planner.finish([results] if isinstance(results, Tensor) else results)
        return linking.link(program)

    return Function(plan, settings)
