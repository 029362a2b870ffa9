"""Attention for a single query, as in decoding."""

import math

from lanewise.jit import (
    Value,
    Variable,
    fma,
    fold_lanes,
    loop,
    maths,
    maximum,
    parallel,
    scratch,
    spans,
    target,
)
from lanewise.kernels.attention.scoring import (
    Adjustments,
    Scoring,
    Softmax,
    causal_offset,
    open_axes,
    seen_blocks,
)
from lanewise.kernels.sizes import open_sizes
from lanewise.kernels.views import Fused, View

_KEYS = 768  # in a block


@open_sizes(open_axes)
def attention_of_one(
    queries: View,
    keys: View,
    values: View,
    adjustments: Adjustments,
    gate: Fused | None,
    offsets: Fused | None,
    out: Fused,
    *,
    scoring: Scoring,
) -> None:
    """Lanes run along each key and value."""
    *batch_shape, length, size = keys.shape
    value_size, dtype = values.shape[-1], out.dtype.compute
    assert isinstance(value_size, int)
    lanes, block_size = target().lanes(dtype), _KEYS
    for batch in parallel(batch_shape, 2 * length * (size + value_size)):
        scores, sums = scratch(dtype, block_size), scratch(dtype, value_size + lanes)
        for span in spans(0, value_size, lanes):
            sums[span] = 0
        softmax = Softmax(sums[0], scoring)
        for start, block in seen_blocks(length, causal_offset(offsets, batch, length), block_size):
            for key in loop(block):
                product = Variable(0, dtype, lanes)
                for span in spans(0, size, lanes, unroll=4):
                    pairs = queries[*batch, span, 0] * keys[*batch, start + key, span]
                    product += fold_lanes(span.keep(pairs, 0), Value.__add__, lanes)
                scores[key] = fold_lanes(product.get(), Value.__add__)
            peak = Variable(-math.inf, dtype, lanes)
            for span in spans(0, block, lanes):
                score = scoring(scores[span])
                for function, x in adjustments:
                    given = [x[*batch, span.at(start + span.start), 0]] if x else []
                    score = function(score, *given)
                scores[span] = score
                peak.set(maximum(peak, span.keep(score, -math.inf)))
            base, shrink = softmax.rebase(fold_lanes(peak.get(), maximum))
            total = Variable(0, dtype, lanes)
            for span in spans(0, block, lanes):
                weights = maths.exp_nonpositive(scores[span] - base)
                given = [gate[*batch, span.at(start + span.start), 0]] if gate else []
                scores[span] = softmax.cleared(weights, *given)
                total += span.keep(weights, 0)
            softmax.total += fold_lanes(total.get(), Value.__add__)
            for span in spans(0, value_size, lanes, unroll=4):
                weighted = Variable(0, dtype, span.width)
                for key in loop(block):
                    weighted.set(fma(values[*batch, start + key, span], scores[key], weighted))
                sums[span] = fma(sums[span], shrink, weighted)
        for span in spans(0, value_size, lanes):
            out[*batch, 0, span] = sums[span] * softmax.scale()
