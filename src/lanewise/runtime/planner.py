"""Plans one program: declares its inputs from a call's arguments, and finishes it."""

import ctypes
import functools
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lanewise import cache
from lanewise.compiler.assemble import assemble
from lanewise.compiler.program import Input, Needs, Program, Slot
from lanewise.dtypes import FLOAT64, INT64, Array, from_numpy
from lanewise.graph.compute import copy
from lanewise.graph.dims import LARGEST_SIZE, Dim, Size, hint, product
from lanewise.graph.plan import Plan
from lanewise.graph.schedule import producers, schedule
from lanewise.graph.tensor import Buffer, Shape, Tensor, dense_strides
from lanewise.jit.compiler import key_of
from lanewise.jit.targets import Target, host
from lanewise.model.constants import Constant
from lanewise.model.limits import check_memory
from lanewise.runtime import native
from lanewise.runtime.function import Function
from lanewise.runtime.settings import Settings

Argument: TypeAlias = Array | int | float
# For each dimension: its fixed size, a name shared by those that tend to be equal, or None.
Declared: TypeAlias = Sequence[int | str | None]


class Planner:
    def __init__(
        self,
        settings: Settings,
        constants: MutableMapping[str, Constant],
        target: Target | None = None,
    ) -> None:
        self.plan = Plan(target or host(), constants, self._evaluate, optimise=settings.optimise)
        self.plan.allowance = settings.memory_limit
        self.named: dict[tuple[str, int], Size] = {}
        self._settings = settings
        self._inputs: list[tuple[Input, Buffer]] = []
        self._next_slot = len(Slot)

    def _given(self, slot: int, value: int, low: int = 0) -> Dim:
        return self.plan.symbols.atom("slot", (slot,), value, low, LARGEST_SIZE << 8)

    def _dimension(self, slot: int, size: int, declared: int | str | None) -> Size:
        given = self.plan.symbols.atom("slot", (slot,), size, 0, LARGEST_SIZE)
        if size < 2 or isinstance(declared, int):
            return int(given)
        shared = given if declared is None else self.named.setdefault((declared, size), given)
        return shared if shared == given else given

    def _strides(self, slot: int, array: Array, shape: Shape) -> Shape:
        """Strides as symbols, except where they are 0, 1, or continue another axis."""
        strides: list[Size] = [0] * array.ndim
        likely: list[Size] = [0, 1, -1]
        for axis in sorted(range(array.ndim), key=lambda a: abs(array.strides[a])):
            if array.shape[axis] > 1:
                in_bytes = self._given(slot + axis, array.strides[axis], -(LARGEST_SIZE << 8))
                matches = (s for s in likely if hint(s) * array.itemsize == in_bytes.hint)
                strides[axis] = next(matches, in_bytes // array.itemsize)
                bool(in_bytes == strides[axis] * array.itemsize)  # true now, and guarded
                likely.append(strides[axis] * shape[axis])
        return tuple(strides)

    def input(self, argument: Argument, declared: Declared | None = None) -> Tensor:
        """The next argument as a tensor. A Python number is an int64 or float64 scalar."""
        if isinstance(argument, np.ndarray):
            array = argument
            needs = Needs.ALIGNED | (Needs.CONTIGUOUS if array.flags.c_contiguous else 0)
        else:
            is_int = isinstance(argument, int)
            array = np.array(argument, (INT64 if is_int else FLOAT64).numpy)
            needs = Needs.PYTHON_INT if is_int else Needs.PYTHON_FLOAT
        dtype, slot, rank = from_numpy(array.dtype), self._next_slot, array.ndim
        self._next_slot += 2 + 2 * rank
        sizes = zip(array.shape, declared or [None] * rank, strict=True)
        shape = tuple(self._dimension(slot + 1 + axis, *size) for axis, size in enumerate(sizes))
        contiguous = array.flags.c_contiguous
        strides = (
            dense_strides(shape) if contiguous else self._strides(slot + 1 + rank, array, shape)
        )

        def example(offset: int) -> int:
            bits = ctypes.string_at(array.ctypes.data + offset * array.itemsize, array.itemsize)
            return int(np.frombuffer(bits, f"i{array.itemsize}")[0])

        buffer = Buffer(dtype, product(shape), self._given(slot, 0), example, varies=True)
        self._inputs.append((Input(dtype.name, rank, int(needs), slot), buffer))
        return Tensor(buffer, dtype, shape, strides)

    def finish(self, results: Sequence[Tensor]) -> Program:
        """The program that returns `results`, each in a new contiguous array."""
        self.plan.label = self.plan.label or "output"
        outputs = [copy(tensor) for tensor in results]
        steps = schedule(self.plan.steps, {tensor.buffer for tensor in outputs}, fold=True)
        inputs = [
            spec._replace(needs=spec.needs | (int(Needs.WRITEABLE) if buffer.writers else 0))
            for spec, buffer in self._inputs
        ]
        program = assemble(inputs, steps, outputs)
        # Each run checks this too, but only after the time that compiling takes.
        check_memory(program.slots[program.total_bytes], self._settings.memory_limit)
        return program

    def _evaluate(self, buffers: Sequence[Buffer]) -> list[Constant]:
        """Constant folding: a program without inputs, run here when its results are needed."""
        outputs = [Tensor(buffer, buffer.dtype, (buffer.size,), (1,)) for buffer in buffers]
        target, self.plan.target = self.plan.target, host()
        try:
            steps = schedule(producers(buffers), set(buffers), fold=False)
            program = assemble([], steps, outputs, once=True)
        finally:
            self.plan.target = target
        check_memory(program.slots[program.total_bytes], self.plan.allowance, "folding constants")
        sources = [value.key for _, value in program.constants], [*map(key_of, program.kernels)]
        recipe = cache.digest(sources, program.slots, [step[:2] for step in program.steps])
        settings = Settings(self._settings.threads, self.plan.allowance)
        run = functools.cache(lambda: Function(lambda: native.link(program), settings).call())
        return [
            Constant(f"{recipe}.{n}", b.dtype, (int(b.size),), lambda n=n: run()[n])  # type: ignore[misc]
            for n, b in enumerate(buffers)
        ]


def compiled(
    body: Callable[..., Tensor | Sequence[Tensor]], settings: Settings, label: str = ""
) -> Function:
    """A function of tensors as a function of arrays and Python numbers. All sizes are symbolic."""
    constants: dict[str, Constant] = {}

    def plan(*arguments: Any) -> native.Linked:
        planner = Planner(settings, constants)
        with planner.plan.active():
            planner.plan.label, planner.plan.specialise = label, settings.specialise is not False
            results = body(*map(planner.input, arguments))
            program = planner.finish([results] if isinstance(results, Tensor) else results)
        return native.link(program)

    return Function(plan, settings)
