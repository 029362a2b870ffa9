"""A model's weights, as programs read them. A process holds each once, for all its sessions."""

import contextlib
import ctypes
import functools
import mmap
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np

from lanewise import cache, extensions
from lanewise.compiler.program import Program
from lanewise.dtypes import UINT8, Array, DType
from lanewise.errors import LimitError
from lanewise.jit import forks, helpers
from lanewise.model.constants import ALIGNMENT, Constant, StoredConstant, aligned_zeros
from lanewise.model.graph import Model
from lanewise.model.limits import check_memory
from lanewise.runtime import shared_memory
from lanewise.runtime.prepared import Build
from lanewise.runtime.shared_memory import HUGE_PAGE

_SLOW_TO_READ_BYTES = 1 << 18  # such a constant is worth handing to another thread
_PAGE, _STREAMED_BYTES = 1 << 12, 1 << 18


def _new_block(size: int) -> Array:
    """Aligned bytes. A large block asks for huge pages, and returns to the system when dropped."""
    if size < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned_zeros((size,), UINT8)
    try:
        pages = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError:
        raise LimitError(f"there is no memory for {size:,} bytes of weights") from None
    block = np.frombuffer(pages, np.uint8)
    start = -block.ctypes.data % HUGE_PAGE
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return block[start : start + size]


def _release_free_memory() -> None:
    """glibc would keep what reading and packing have used, which can be as much as the weights."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def alignment_of(size: int) -> int:
    """Large weights stream from memory several percent faster if they start on a page."""
    return _PAGE if size >= _STREAMED_BYTES else ALIGNMENT


def _bounds(values: Sequence[Constant]) -> list[int]:
    """Where each starts in a block, and then its size."""
    bounds = [0]
    for value in values:
        bounds[-1] += -bounds[-1] % alignment_of(value.nbytes)
        bounds.append(bounds[-1] + value.nbytes)
    return [*bounds[:-1], bounds[-1] + -bounds[-1] % ALIGNMENT]


def _room(values: Sequence[Constant]) -> int:
    return _bounds(values)[-1]


def _laid_out(values: Sequence[Constant], block: Array) -> Iterator[tuple[Constant, Array]]:
    starts = _bounds(values)
    return ((v, block[start : start + v.nbytes]) for v, start in zip(values, starts, strict=False))


def _is_small(value: Constant) -> bool:
    return value.nbytes <= _SLOW_TO_READ_BYTES


def _fill(homes: Iterable[tuple[Constant, Array]]) -> None:
    with helpers.sharing() as later:
        for value, home in sorted(homes, key=lambda pair: -pair[0].nbytes):
            if _is_small(value):
                value.fill(home)
            else:
                later(functools.partial(value.fill, home))


def store_group(entry: str, members: Sequence[Constant]) -> None:
    """With a copy of the small ones, which would take longer to open than to read."""
    if not cache.find(entry):  # running processes hold locks on it
        small = (value.memory for value in members if _is_small(value))
        cache.write(entry, b"", [np.concatenate([np.empty(0, np.uint8), *small])])


def _fill_group(entry: str, members: Sequence[Constant], block: Array) -> None:
    homes = dict(_laid_out(members, block))
    small = [value for value in members if _is_small(value)]
    copies = np.empty(sum(value.nbytes for value in small), np.uint8)
    if (found := cache.find(entry)) and found.fill(0, copies):
        for value in small:
            homes.pop(value)[:], copies = copies[: value.nbytes], copies[value.nbytes :]
    _fill(homes.items())


class _Homes(forks.Turns):
    """The bytes of each constant that some session of one model has placed."""

    def __init__(self) -> None:
        super().__init__()
        self.by_key: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()


_homes_by_model: weakref.WeakValueDictionary[str, _Homes] = weakref.WeakValueDictionary()


class Weights:
    def __init__(
        self, model: Model, allowance: int, operators: Collection[str], build: Build | None
    ) -> None:
        self._key, self._allowance, self._operators = model.key, allowance, operators
        # Packed and folded weights, for as long as some program uses them.
        self.derived: weakref.WeakValueDictionary[str, Constant] = weakref.WeakValueDictionary()
        self._own = {value.key: value for value in model.constants.values()}
        check_memory(sum(value.nbytes for value in self._own.values()), allowance, "the model")
        self._homes = _homes_by_model.setdefault(model.key, _Homes()) if model.key else _Homes()
        self._groups = build.groups if build else ()

    def restored(self, key: str, dtype: DType, shape: tuple[int, ...], _: None) -> Constant:
        """A constant that a stored program names."""

        def read(memory: Array) -> None:
            if not cache.require(name).fill(0, memory):
                raise cache.MissingError(f"its entry {name} is damaged")

        name, known = cache.digest(self._key, key), self._own.get(key) or self.derived.get(key)
        return known or StoredConstant(key, dtype, shape, read)

    def store(self, constants: Sequence[Constant]) -> None:
        """See to it that the cache has those of these constants that are not the model's own."""
        for value in constants:
            name = cache.digest(self._key, value.key)
            if value.key not in self._own and not cache.find(name):
                cache.write(name, b"", [value.memory])

    def place(self, program: Program, then: Callable[[Constant], None] = lambda _: None) -> None:
        """Put the constants that no earlier program uses into one block, in the order of use.

        `then` is told of each that had to be made, as soon as it is there.
        """
        # A key cannot stand for what outside code makes.
        homes = _Homes() if extensions.may_shape(self._operators) else self._homes

        def settle(value: Constant, home: Array) -> None:
            value.move(homes.by_key.setdefault(value.key, home))
            self.derived.setdefault(value.key, value)

        def homeless() -> list[Constant]:
            return [value for _, value in program.constants if value.home is None]

        with homes.lock:
            for value in homeless():
                if (home := homes.by_key.get(value.key)) is not None:
                    settle(value, home)
            check_memory(_room(homeless()), self._allowance, "packing its weights")
            for value, home in self._shared(homeless()):
                settle(value, home)
            block = _new_block(_room(new := homeless()))
            if is_read := all(map(self._is_at_hand, new)):
                _fill(_laid_out(new, block))
            for value, home in _laid_out(new, block):
                if not is_read:
                    value.fill(home)
                settle(value, home)
                then(value)
        if len(block) >= HUGE_PAGE and not is_read:
            _release_free_memory()

    def _is_at_hand(self, value: Constant) -> bool:
        """Whether it only has to be read. Making one may plan, which no helper thread can."""
        return isinstance(value, StoredConstant) or value.key in self._own

    def _shared(self, values: Sequence[Constant]) -> Iterator[tuple[Constant, Array]]:
        """The homes of those that the processes which serve a prepared model hold together."""
        stored = {value.key: value for value in values if self._is_at_hand(value)}
        for group in self._groups:
            if all(key in stored for key in group.keys):
                members = [stored[key] for key in group.keys]
                size, fill = _room(members), functools.partial(_fill_group, group.entry, members)
                if (block := shared_memory.block(group.entry, size, fill)) is not None:
                    yield from _laid_out(members, block)
