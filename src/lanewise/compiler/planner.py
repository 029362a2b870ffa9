"""Plans one program: declares its inputs from a call's arguments, and finishes it."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lanewise import cache
from lanewise.compiler.assemble import Result, assemble
from lanewise.compiler.program import Input, Needs, Program, Slot
from lanewise.compiler.reuse import reusing_inputs
from lanewise.dtypes import BOOL, FLOAT64, INT64, Array, DType, from_numpy
from lanewise.errors import UnsupportedError
from lanewise.graph import known
from lanewise.graph.compute import copy
from lanewise.graph.dims import LARGEST_SIZE, Dim, Size, hint, product, settled
from lanewise.graph.plan import Plan
from lanewise.graph.schedule import producers, schedule
from lanewise.graph.tensor import Buffer, Shape, Tensor, dense_strides
from lanewise.jit.compiler import key_of
from lanewise.jit.targets import Target, host
from lanewise.model.constants import Constant
from lanewise.model.graph import Node
from lanewise.model.limits import check_memory
from lanewise.ops import registry

Argument: TypeAlias = Array | int | float
# For each dimension: its fixed size, a name shared by those that tend to be equal, or None.
Dimensions: TypeAlias = Sequence[int | str | None]


def _leading_axes(rank: int) -> int:
    """How many may be a batch or a count of tokens. One of those always gets a plan of its own."""
    return 2 if rank in (2, 3) else 1


class Planner:
    """`run` gives the outputs of a program without inputs, within a limit of memory."""

    def __init__(
        self,
        run: Callable[[Program, int], list[Array]],
        derived: MutableMapping[str, Constant],
        memory_limit: int,
        target: Target | None = None,
    ) -> None:
        self.plan = Plan(target or host(), derived, self, allowance=memory_limit)
        self.constants: Mapping[str, Constant] = {}  # the model's, by name
        self.named: dict[tuple[str, int], Size] = {}
        self.declared: list[Input] = []
        self.registers: dict[Buffer, int] = {}  # of the inputs
        self.results: Sequence[Result] = ()  # once the program is assembled
        self._run, self._memory_limit = run, memory_limit
        self._buffers: dict[int, Buffer] = {}  # of the inputs, by slot
        self._whole: set[object] = set()
        self._next_slot = len(Slot)

    def _given(self, slot: int, value: int, low: int = 0) -> Dim:
        return self.plan.symbols.atom("slot", (slot,), value, low, LARGEST_SIZE << 8)

    def _dimension(self, slot: int, size: int, declared: int | str | None) -> Size:
        given = self.plan.symbols.atom("slot", (slot,), size, 0, LARGEST_SIZE)
        if size < 2 or declared == size:
            return int(given)
        shared = (
            self.named.setdefault((declared, size), given) if isinstance(declared, str) else given
        )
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

    def _declare(self, dtype: str, rank: int, needs: int, register: int) -> None:
        self.declared.append(Input(dtype, rank, int(needs), self._next_slot, register))
        self._next_slot += 2 + 2 * rank

    def absent(self, register: int) -> None:
        """Declare that the next argument is None."""
        self._declare(BOOL.name, 0, Needs.ABSENT, register)

    def input(
        self,
        argument: Argument,
        declared: Dimensions | None = None,
        register: int = 0,
        is_contiguous: bool = True,
    ) -> Tensor:
        """The next argument as a tensor. A Python number is an int64 or float64 scalar.

        An array that only happens to be contiguous is not marked so in its register.
        """
        return self.unread_input(argument, declared, register, is_contiguous)()

    def unread_input(
        self,
        argument: Argument,
        declared: Dimensions | None,
        register: int,
        is_contiguous: bool = True,
    ) -> Callable[[], Tensor]:
        """Like `input`, but its open sizes get no guards until the tensor is asked for."""
        if isinstance(argument, np.ndarray):
            array, is_contiguous = argument, is_contiguous and argument.flags.c_contiguous
            needs = Needs.ALIGNED | (Needs.CONTIGUOUS if is_contiguous else 0)
        else:
            is_int = isinstance(argument, int)
            array = np.array(argument, (INT64 if is_int else FLOAT64).numpy)
            needs = Needs.PYTHON_INT if is_int else Needs.PYTHON_FLOAT
        dtype, slot, rank = from_numpy(array.dtype), self._next_slot, array.ndim
        declared = declared if declared and len(declared) == rank else [None] * rank
        axes = [*zip(itertools.count(slot + 1), array.shape, declared)]
        for axis in axes:
            if isinstance(axis[-1], int):
                self._dimension(*axis)
        self._declare(dtype.name, rank, needs, register)

        def example(offset: int) -> int:
            bits = ctypes.string_at(array.ctypes.data + offset * array.itemsize, array.itemsize)
            return int(np.frombuffer(bits, f"i{array.itemsize}")[0])

        def read() -> Tensor:
            shape = tuple(itertools.starmap(self._dimension, axes))
            for size in shape[: _leading_axes(rank)]:
                settled(size, least=2)
            strides = dense_strides(shape)
            if not is_contiguous:
                strides = self._strides(slot + 1 + rank, array, shape)
            buffer = Buffer(dtype, product(shape), self._given(slot, 0), example, varies=True)
            self.registers[buffer], self._buffers[slot] = register, buffer
            tensor = Tensor(buffer, dtype, shape, strides)
            self._whole.add(tensor.key)
            return tensor

        return read

    def is_whole_input(self, x: Tensor, dtype: DType) -> bool:
        return x.view(dtype).key in self._whole

    def finish(self, results: Sequence[Tensor], spent: Collection[int] = ()) -> Program:
        """The program that returns `results`, each in a new contiguous array."""
        self.plan.label = self.plan.label or "output"
        return self.assembled([Result(copy(tensor)) for tensor in results], spent)

    def assembled(self, results: Sequence[Result], spent: Collection[int] = ()) -> Program:
        """A result may take over the memory of an input in one of the `spent` registers."""
        made = {r.tensor.buffer for r in results if r.tensor.buffer.address is None}
        steps = schedule(self.plan.steps, made, fold=True)
        if spent and self.plan.optimise:
            free = {buffer: number for buffer, number in self.registers.items() if number in spent}
            steps, results = reusing_inputs(steps, results, free)
        written = {slot for slot, buffer in self._buffers.items() if buffer.writers}
        inputs = [
            spec._replace(needs=spec.needs | int(Needs.WRITEABLE) * (spec.slot in written))
            for spec in self.declared
        ]
        program, self.results = assemble(inputs, steps, results), results
        # Each run checks this too, but only after the time that compiling takes.
        check_memory(program.slots[program.total_bytes], self._memory_limit)
        return program

    def evaluate(self, buffers: Sequence[Buffer]) -> list[Constant]:
        """Constant folding: a program without inputs, run when its results are needed."""
        outputs = [Result(Tensor(buffer, buffer.dtype, (buffer.size,), (1,))) for buffer in buffers]
        target, self.plan.target = self.plan.target, host()
        try:
            steps = schedule(producers(buffers), set(buffers), fold=False)
            program = assemble([], steps, outputs, once=True)
        finally:
            self.plan.target = target
        check_memory(program.slots[program.total_bytes], self.plan.allowance, "folding constants")
        sources = [value.key for _, value in program.constants], [*map(key_of, program.kernels)]
        recipe = cache.digest(sources, program.slots, [step[:2] for step in program.steps])
        run = functools.cache(functools.partial(self._run, program, self.plan.allowance))
        return [
            Constant(f"{recipe}.{n}", b.dtype, (int(b.size),), lambda n=n: run()[n])  # type: ignore[misc]
            for n, b in enumerate(buffers)
        ]

    def trace(
        self, nodes: Sequence[Node], values: dict[str, Any], names: Sequence[str]
    ) -> list[Any]:
        def item(name: str) -> Any:
            if name and name not in values:
                values[name] = known.from_constant(self.constants[name])
            return values.get(name)

        for node in nodes:
            if node.operator in registry.CONTROL_FLOW:
                raise UnsupportedError(f"{node.label} is not supported in this subgraph")
            inputs = [item(name) for name in node.inputs]
            results = registry.call(node.operator, inputs, node.attributes, len(node.outputs))
            values.update(
                (n, result) for n, result in zip(node.outputs, results, strict=False) if n
            )
        return [item(name) for name in names]
