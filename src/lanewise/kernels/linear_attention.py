"""Linear attention's recurrence. The columns of a head's state never meet, so tasks are strips."""

from lanewise.dtypes import FLOAT32
from lanewise.jit import Variable, fma, loop, spans, target
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.product.slices import terms
from lanewise.kernels.views import Fused, View


def linear_attention(
    out: Fused,
    state: View,
    snapshots: Fused | None,
    q: View,
    k: View,
    v: View,
    decay: View | None,
    beta: View | None,
    *,
    readers: int,
) -> None:
    """Each operand starts with [batch, key heads, state heads for each], and then time.

    `state` has [key size, value size] there. `q` and `out` have an axis for the `readers` of a
    state after time.
    """
    *heads, depth, columns = state.shape
    steps, lanes = v.shape[3], target().lanes(FLOAT32)
    for head, start, stop in row_chunks(heads, columns, 4 * lanes, steps * depth):
        for span in spans(start, stop, lanes, unroll=4):
            for time in loop(steps):
                now, update = (*head, time), v[*head, time, span]
                if beta is not None:
                    recalled = Variable(0, FLOAT32, span.width)
                    for (i,) in terms([depth], [recalled]):
                        key = k[*now, i] * decay[*now, i] if decay else k[*now, i]
                        recalled.set(fma(key, state[*head, i, span], recalled))
                    update = beta[now] * (update - recalled)
                sums = [Variable(0, FLOAT32, span.width) for _ in range(readers)]
                for (i,) in terms([depth], sums):
                    old = state[*head, i, span]
                    new = fma(k[*now, i], update, old * decay[*now, i] if decay else old)
                    state[*head, i, span] = new
                    if snapshots is not None:
                        snapshots[*now, i, span] = new
                    for reader, total in enumerate(sums):
                        total.set(fma(q[*now, reader, i], new, total))
                for reader, total in enumerate(sums):
                    out[*now, reader, span] = total.get()
