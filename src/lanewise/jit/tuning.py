"""The figures by which kernels are cut to fit a processor. They decide speed, never a meaning."""

from dataclasses import dataclass

_KIB = 1024


@dataclass(frozen=True)
class Caches:
    """Of one core, in bytes."""

    second_level: int
    line: int = 64
    page: int = 4 * _KIB  # the processor's own prefetching stops at the end of one
    followed_row: int = _KIB  # it learns to follow rows that are longer than this
    resident: int = 100 * _KIB  # smaller weights are soon in the cache, if they ever leave it

    @property
    def working_set(self) -> int:
        """What a kernel can expect to keep in the second level, beside what passes through."""
        return self.second_level * 7 // 16


@dataclass(frozen=True)
class Tuning:
    caches: Caches | None  # None on a microcontroller, where memory is as near as it is scarce
    # The vector multiply-adds that take as long as reading one vector of weights from memory.
    products_per_read: int = 7
    # Whether narrow weights can be widened on ports that the multiply-adds leave idle.
    widens_for_free: bool = False
    # The register tile (rows, vectors) of paired products, where those are faster than plain ones.
    paired_tile: tuple[int, int] | None = None


MICROCONTROLLER = Tuning(None)
# For any other processor that is not listed below, and for exports, which may run on any.
GENERIC = Tuning(Caches(1024 * _KIB))
# By LLVM's name for the processor.
MEASURED = {
    # Its adders have ports of their own too, but 16 registers leave a paired tile too small to pay.
    "znver3": Tuning(Caches(512 * _KIB), widens_for_free=True),
    "znver5": Tuning(Caches(1024 * _KIB), widens_for_free=True, paired_tile=(8, 2)),
}
