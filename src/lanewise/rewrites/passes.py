"""Passes over whole feature maps that a network can do without."""

from lanewise.dtypes import FLOAT32
from lanewise.graph.dims import hint, same
from lanewise.ops.recoding import time_over_plain
from lanewise.rewrites.graph import Edge, Operation, apply, reapply
from lanewise.rewrites.matcher import constant, op, rule, tensor

_MOST_READERS = 256  # of one input, each of which looks at the others
_LEAST_PIXELS_PER_MAP = 4  # scaled weights are also packed in each call


@rule(op("Concat", tensor("first")))
def growing_concatenation(root: Operation, first: Edge) -> Edge | None:
    """In a dense block each one repeats the one before, which can then lie inside it."""
    if len(first.readers) > _MOST_READERS:
        return None
    head, held = first, 1  # an edge that joins so many of the first inputs
    while longer := [
        other
        for other, number in head.readers
        if number == 0 and other.operator == "Concat" and other.position < root.position
        if other.attributes == root.attributes and 1 < len(other.inputs) <= len(root.inputs) - held
        if other.inputs[1:] == root.inputs[held : held + len(other.inputs) - 1]
    ]:
        head, held = longer[0].output, held + len(longer[0].inputs) - 1
    return apply("Concat", head, *root.inputs[held:], **root.attributes) if held > 1 else None


@rule(op("Conv", (tensor("x") * tensor("gate")).unshared, constant("w"), group=1))
def gated_weights(root: Operation, x: Edge, gate: Edge, w: Edge) -> Edge | None:
    """Squeeze-and-excite scales the channels of one image, and so may scale the weights instead."""
    image, (maps, channels, *kernel) = x.tensor, w.tensor.shape
    wanted = 1, channels, *[1] * len(kernel)
    if not (gate.tensor.rank == image.rank and all(map(same, gate.tensor.shape, wanted))):
        return None
    is_pointwise = all(taps == 1 for taps in kernel) and not any(root.attributes.get("pads", ()))
    is_plain = w.tensor.dtype is image.dtype is FLOAT32 and time_over_plain(int(maps)) == 1
    is_large = hint(image.size) >= _LEAST_PIXELS_PER_MAP * maps * channels
    fits = is_pointwise and is_plain and is_large and "nonzero" not in root.attributes
    return reapply(root, x, apply("Mul", w, gate)) if fits else None
