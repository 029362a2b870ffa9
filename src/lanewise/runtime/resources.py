"""What all the programs of one model share: its weights, each held once, and its arenas."""

import contextlib
import itertools
import mmap
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from lanewise import cache, extensions
from lanewise.compiler.program import Program
from lanewise.dtypes import UINT8, Array, DType
from lanewise.errors import LimitError
from lanewise.jit import compiler, helpers
from lanewise.model.constants import ALIGNMENT, Constant, StoredConstant, aligned_zeros
from lanewise.model.graph import Model
from lanewise.model.limits import MOST_GROWTH, check_memory
from lanewise.runtime import block_loop
from lanewise.runtime.settings import Settings

_HUGE_PAGE = 1 << 21


def new_block(size: int) -> Array:
    """Aligned bytes. A large block asks for huge pages, and returns to the system when dropped."""
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned_zeros((size,), UINT8)
    try:
        pages = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError:
        raise LimitError(f"there is no memory for {size:,} bytes of weights") from None
    block = np.frombuffer(pages, np.uint8)
    start = -block.ctypes.data % _HUGE_PAGE
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return block[start : start + size]


class Resources:
    """Without a `key`, nothing of the model goes to the plan cache."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.constants, self.settings = model.constants, settings
        self.arenas: list[Array] = []
        self.heaps: list[Array] = []  # see `heap`; these too are the ones that no call is using
        self.generators: dict[str, object] = {}  # of its random nodes
        # Packed and folded weights, for as long as some program uses them.
        self.derived: weakref.WeakValueDictionary[str, Constant] = weakref.WeakValueDictionary()
        self._own = {value.key: value for value in model.constants.values()}
        self.allowance = settings.memory_limit + MOST_GROWTH * model.file_bytes
        check_memory(sum(value.nbytes for value in self._own.values()), self.allowance, "the model")
        self.operators = {node.operator for node in model.graph.all_nodes()}
        # Planning may add to a model's strings, which a stored program would then lack.
        cacheable = model.key and model.strings is None and not extensions.may_shape(self.operators)
        self.key = cache.digest(model.key, compiler.host_key()) if cacheable else ""
        if not self.key or cache.read(self.key) is None:
            from lanewise.ops import registry  # the check imports every operator

            if not self.operators.isdisjoint(registry.CONTROL_FLOW):
                helpers.compile_ahead([block_loop.trace])
            registry.check(model.graph)
            if self.key:
                cache.write(self.key, b"checked")

    def restored(self, key: str, dtype: DType, shape: tuple[int, ...], _: None) -> Constant:
        """A constant that a stored program names."""

        def read(memory: Array) -> None:
            entry = cache.find(name)
            if not (entry and entry.fill(0, memory)):
                raise cache.MissingError

        name, known = cache.digest(self.key, key), self._own.get(key) or self.derived.get(key)
        return known or StoredConstant(key, dtype, shape, read)

    def store(self, constants: Sequence[Constant]) -> None:
        """See to it that the cache has those of these constants that are not the model's own."""
        for value in constants:
            name = cache.digest(self.key, value.key)
            if value.key not in self._own and not cache.find(name):
                cache.write(name, b"", [value.memory])

    def place(self, program: Program, then: Callable[[Constant], None] = lambda _: None) -> None:
        """Put the constants that no earlier program uses into one block, in the order of use.

        `then` is told of each as soon as it is there.
        """
        new = [value for _, value in program.constants if value.home is None]
        sizes = (value.nbytes + -value.nbytes % ALIGNMENT for value in new)
        *starts, total = itertools.accumulate(sizes, initial=0)
        check_memory(total, self.allowance, "packing its weights")
        block = new_block(total)
        for value, start in zip(new, starts, strict=True):
            value.fill(home := block[start : start + value.nbytes])
            value.move(home)
            self.derived.setdefault(value.key, value)
            then(value)
