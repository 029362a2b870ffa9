"""The layers of models that carry a state of fixed size from token to token."""

from lanewise.dtypes import FLOAT32
from lanewise.errors import quote
from lanewise.graph import known
from lanewise.graph.compute import cast, concatenate, copy, elementwise, reshape
from lanewise.graph.operands import mutable, result
from lanewise.graph.plan import empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import maths
from lanewise.kernels import linear_attention as kernels
from lanewise.ops.checks import expect, floating
from lanewise.ops.convolution import conv
from lanewise.ops.onnx.elementwise.activations import swish
from lanewise.ops.onnx.layers.attention import split_heads
from lanewise.ops.registry import operator

# Whether each rule takes a decay, and a beta.
_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


@operator("LinearAttention")
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    outputs: int = 2,
) -> tuple[Tensor, ...]:
    dtype, heads = floating(query, key, value, decay, beta), v_num_heads or kv_num_heads
    expect(
        _RULES.get(update_rule) == (bool(decay), bool(beta)),
        f"the rule {quote(update_rule)} is unknown, or does not fit the decay and beta given",
    )
    q, k, v = (
        split_heads(cast(x, FLOAT32), count)
        for x, count in [(query, q_num_heads), (key, kv_num_heads), (value, heads)]
    )
    (batch, _, steps, depth), columns = k.shape, v.shape[3]
    expect(
        query.shape[:2] == value.shape[:2] == (batch, steps)
        and q.shape[3] == depth != 0
        and q_num_heads % kv_num_heads == heads % kv_num_heads == 0
        and (not v_num_heads or q_num_heads == kv_num_heads),
        f"{query}, {key} and {value} do not fit {q_num_heads}, {kv_num_heads} and {heads} heads",
    )
    readers, shape = q_num_heads // kv_num_heads, (batch, heads, depth, columns)
    expect(not past_state or past_state.shape == shape, f"the state must be {list(shape)}")
    start = cast(past_state, FLOAT32) if past_state else known.constant(0, FLOAT32)
    state, state_dtype = copy(start, empty(FLOAT32, shape)), floating(past_state or query)

    def grouped(x: Tensor) -> Tensor:
        return x.split_axis(1, [kv_num_heads, heads // kv_num_heads])

    if decay is not None:
        factors = split_heads(elementwise(maths.exp, decay, dtype=FLOAT32), heads)
        decay = grouped(factors.broadcast_to((batch, heads, steps, depth)))
    if beta is not None:
        beta = grouped(beta.broadcast_to((batch, steps, heads)).permute([0, 2, 1]))
        beta = cast(beta, FLOAT32)
    out = empty(FLOAT32, (batch, heads, steps, readers, columns), (0, 2, 1, 3, 4))
    snapshots = empty(state_dtype, (batch, steps, *shape[1:]))
    launch(
        kernels.linear_attention,
        result(grouped(out)),
        mutable(grouped(state)),
        result(grouped(snapshots.move_axis(1, 2))) if outputs > 2 else None,
        q.split_axis(1, [kv_num_heads, readers]).move_axis(2, 3).unsqueeze(2),
        k.unsqueeze(2),
        grouped(v),
        decay,
        beta,
        readers=readers,
        flops=(4 + 2 * readers) * steps * state.size,
    )
    factor = scale or int(depth) ** -0.5
    out = elementwise(lambda total: total * factor, out.move_axis(2, 1), dtype=dtype)
    return (
        reshape(out, (batch, steps, heads * readers * columns)),
        cast(state, state_dtype),
        snapshots,
    )


@operator("CausalConvWithState")
def causal_conv_with_state(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    dtype = floating(x, w, bias, past_state)
    expect(activation in ("none", "silu", "swish"), f"there is no activation {quote(activation)}")
    expect(
        x.rank == w.rank == 3 and w.shape[:2] == (x.shape[1], 1) and w.shape[2] > 0 < dilation,
        f"the weights {w} with dilation {dilation} do not fit {x}",
    )
    shape = (*x.shape[:2], (w.shape[2] - 1) * dilation)
    expect(not past_state or past_state.shape == shape, f"the state must be {list(shape)}")
    history = concatenate([past_state or known.constant(0, dtype).broadcast_to(shape), x], 2)
    state = history.slice(2, x.shape[2], shape[2])
    if x.is_empty:
        return x, state
    operands = (
        cast(history, dtype.compute),
        cast(w, dtype.compute),
        bias and cast(bias, dtype.compute),
    )
    out = conv(*operands, dilations=[dilation], group=int(x.shape[1]))
    return cast(out if activation == "none" else swish(out), dtype), state
