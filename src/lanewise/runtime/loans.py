"""A caller's buffers, lent for the outputs of one call, as the native loops read them."""

from enum import IntEnum
from typing import NamedTuple

from lanewise.dtypes import Array


class Loan(NamedTuple):
    """A call's last argument, after its inputs. See `bound`."""

    words: Array
    buffers: list[Array | None]  # one for each output


class LoanWord(IntEnum):
    SAVE = 0  # `void (int64 *context, void *start, int64 size)`; see `kernels.journal`
    UNDO = 1  # `void (int64 *words)`
    MEMORY = 2  # of the journal
    ROOM = 3
    USED = 4
    LIMIT = 5
    SHARED = 6  # the bytes of the buffers that hold an input
    COUNT = 7  # of the buffers
    USES = 8  # a `Use` for each buffer, then where each starts, and then room for the survey


class Use(IntEnum):
    """What a run may do with a buffer."""

    NOTHING = 0
    WRITE = 1  # it overlaps nothing
    UPDATE = 2  # it starts with all of one input, and overlaps nothing else


JOURNAL_FULL = -1  # in place of a kernel's status
