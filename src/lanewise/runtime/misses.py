"""Tells the `lanewise` logger what had to be compiled, and why the cache did not serve."""

import logging
import os

from lanewise import cache, extensions
from lanewise.compiler.program import Block, Program, Registers
from lanewise.errors import logger, printable, quote
from lanewise.runtime import prepared
from lanewise.runtime.plan_cache import PlanCache
from lanewise.runtime.resources import Resources

_MOST_SHOWN = 4  # inputs
_warned: set[str] = set()


def _refusal(key: str) -> str:
    """Why an entry that may well be there cannot be used."""
    try:
        cache.Entry(key)
    except PermissionError as error:
        hint = "entries that `lanewise prepare` writes as root serve every user"
        return f"its entry cannot be used: {error.strerror or error} ({hint})"
    except OSError:
        pass
    return ""


def _not_prepared(resources: Resources) -> str:
    """Why a prepared folder has no build that serves. Nothing for any other folder."""
    precision, builds = resources.settings.precision, prepared.builds(resources.model.key)
    if cpus := [build.cpu for build in builds if build.precision == precision]:
        return f"it was prepared for {', '.join(cpus)}, which this processor cannot run"
    if builds:
        return f"it was not prepared for the precision {precision}"
    if (stamp := cache.read(prepared.STAMP)) is None:
        return ""
    if stamp != prepared.versions():
        return f"the folder was prepared by {stamp.decode()}, not by {prepared.versions().decode()}"
    return "the folder was not prepared for this model, or its files have changed since"


def _why(resources: Resources, plans: PlanCache | None, program: Program) -> tuple[str, bool]:
    """The reason, and whether somebody has seen to it that there should be none."""
    is_meant = resources.build is not None
    if extensions.may_shape(resources.operators):
        return "plans that your own operator or rewrite may shape are not stored", False
    if plans is None:
        return "a model that is small and given as bytes, or given weights, is not stored", False
    if not plans.can_store(program):
        return f"a plan that ends at {program.ending.label}, in Python, is not stored", False
    if plans.trouble:
        return plans.trouble, is_meant
    if reason := _refusal(prepared.key_of(resources.model.key)) or _refusal(plans.key):
        return reason, True
    if is_meant:
        return "no prepared program takes these inputs and gives these outputs", True
    if reason := _not_prepared(resources):
        return reason, True
    if not cache.limit():
        return "LANEWISE_CACHE_MB is 0", False
    if os.path.isdir(cache.folder()) and not os.access(cache.folder(), os.W_OK):
        return "it has no plan for these inputs, and is read-only", False
    return "it had no plan for these inputs", False


def report(
    resources: Resources,
    plans: PlanCache | None,
    block: Block,
    registers: Registers,
    program: Program,
    seconds: float,
) -> None:
    """A miss that spoils a deployment is a warning, once for each model and reason."""
    if cache.is_preparing():
        return
    reason, is_unexpected = _why(resources, plans, program)
    is_new = is_unexpected and (key := resources.key + reason) not in _warned
    if is_new:
        _warned.add(key)
    held = filter(None, (registers(spec.register) for spec in program.inputs))
    shapes = [f"{each.array.dtype.name}{list(each.array.shape)}" for each in held]
    more = f" and {len(shapes) - _MOST_SHOWN} more" if len(shapes) > _MOST_SHOWN else ""
    logger().log(
        logging.WARNING if is_new else logging.INFO,
        "compiled %s%s for %s in %.2f s (%d kernels); the cache %s did not serve: %s",
        "" if block == Block() else f"the block at {block.position} of ",
        quote(resources.model.name) if resources.model.name else "a model",
        (", ".join(shapes[:_MOST_SHOWN]) or "no input") + more,
        seconds,
        len(program.kernels),
        quote(cache.folder()),
        printable(reason),
    )
