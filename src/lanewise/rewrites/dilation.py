"""TensorFlow spells a dilated convolution as a plain one over the phases of its input."""

from lanewise.graph import known
from lanewise.graph.compute import pad
from lanewise.graph.dims import Size
from lanewise.graph.tensor import Tensor
from lanewise.model.tensor_spec import TensorSpec
from lanewise.rewrites.common import reshaped
from lanewise.rewrites.graph import Edge, Operation, apply, reapply
from lanewise.rewrites.matcher import Pattern, op, rule, tensor


def _perhaps_reshaped(inner: Pattern) -> Pattern:
    """A convolution along one axis gets a second of length 1, and loses it again."""
    return inner | op(("tflite.EXPAND_DIMS", "tflite.RESHAPE", "tflite.SQUEEZE"), inner).unshared


_SPREAD = op("tflite.SPACE_TO_BATCH_ND", tensor("x")).unshared.named("spread")
_CONVOLUTION = op(
    ("tflite.CONV_2D", "tflite.DEPTHWISE_CONV_2D"),
    _perhaps_reshaped(_SPREAD).named("phases"),
    padding="VALID",
    stride_h=1,
    stride_w=1,
    dilation_h_factor=1,
    dilation_w_factor=1,
).unshared.named("sums")


def bordered(x: Tensor, *, borders: list[tuple[Size, Size]], spec: TensorSpec) -> Tensor:
    if all(pair == (0, 0) for pair in borders):
        return x
    return pad(x, borders, known.constant(spec.zero if spec.is_quantized else 0, x.dtype))


@rule(op("tflite.BATCH_TO_SPACE_ND", _perhaps_reshaped(_CONVOLUTION)))
def dilated_convolution(
    root: Operation, x: Edge, spread: Edge, phases: Edge, sums: Edge
) -> Edge | None:
    assert spread.producer and sums.producer
    amounts = (*spread.producer.inputs[1:], *root.inputs[1:])
    block, pads, block_after, crops = (known.sizes_at_hand(edge.tensor) for edge in amounts)
    if not (block and pads and crops and block == block_after and x.tensor.rank == len(block) + 2):
        return None
    # Where the added axis is, in [batch, height, width, channels].
    added = [] if len(block) == 2 else [1 if sums.producer.inputs[1].tensor.shape[1] == 1 else 2]

    def with_added(values: tuple[Size, ...]) -> tuple[Size, ...]:
        return (*values[: added[0]], 1, *values[added[0] :]) if added else values

    pairs = ((spread, phases), (root.inputs[0], sums))
    if len(block) > 2 or any(with_added(a.tensor.shape) != b.tensor.shape for a, b in pairs):
        return None
    # What is cropped from the result need not be added to the input.
    spare = [before - cropped for before, cropped in zip(pads, crops, strict=True)]
    if any(amount < 0 for amount in spare):
        return None
    borders = [(0, 0), *zip(spare[::2], spare[1::2], strict=True), (0, 0)]
    padded = apply(bordered, x, borders=borders, spec=spread.producer.attributes["takes"][0])
    _, down, across = map(int, with_added((1, *block)))
    image = reshaped(padded, with_added(padded.tensor.shape))
    out = reapply(sums.producer, image, dilation_h_factor=down, dilation_w_factor=across)
    shape = out.tensor.shape
    return reshaped(out, tuple(size for axis, size in enumerate(shape) if axis not in added))
