"""How a kernel has a caller's memory saved, so that a refused call can put it back."""

from lanewise.dtypes import INT64, UINT8
from lanewise.jit import Int, Pointer, as_value, loop, where
from lanewise.jit.foreign import invoke
from lanewise.jit.kernel import Context, run_context

# One more word of a run's context: the address of the journal, which starts with its function.
JOURNAL = Context.SIZE


def save(start: Pointer, count: Int, stride: Int = 1) -> None:
    """Save `count` elements, `stride` apart. Not for use in a parallel loop."""
    context = run_context()
    function = context.follow(JOURNAL, INT64).follow(0, UINT8).address
    is_dense = as_value(stride) == 1
    size = where(is_dense, as_value(count), 1) * start.dtype.itemsize
    for run in loop(where(is_dense, 1, as_value(count))):
        invoke(function, context, start + run * stride, size)
