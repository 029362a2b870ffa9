"""Einsum, as views, sums and matrix products."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from lanewise.errors import quote
from lanewise.graph.compute import reshape
from lanewise.graph.dims import Size, hint, product
from lanewise.graph.tensor import Tensor, broadcast_shapes
from lanewise.ops.checks import expect, numeric
from lanewise.ops.onnx.elementwise.arithmetic import multiply
from lanewise.ops.onnx.reductions.reduce import reduce_sum
from lanewise.ops.products import matmul
from lanewise.ops.registry import operator

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class _Labelled(NamedTuple):
    """A tensor with a letter for each axis. An ellipsis's axes are "0", "1", ... from the right."""

    tensor: Tensor
    labels: Sequence[str]

    def arranged(self, labels: Sequence[str]) -> Tensor:
        """With these axes: a repeated label walks a diagonal, and a new one has length 1."""
        tensor = self.tensor
        axes = [[a for a, own in enumerate(self.labels) if own == label] for label in labels]
        shape = [tensor.shape[found[0]] if found else 1 for found in axes]
        return tensor.restride(shape, [sum(tensor.strides[a] for a in found) for found in axes])

    def summed(self, kept: Collection[str]) -> "_Labelled":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        tensor = reduce_sum(self.tensor, axes, keepdims=0) if axes else self.tensor
        return _Labelled(tensor, [label for label in self.labels if label in kept])


def _labels(term: str, hidden: int) -> list[str]:
    before, dots, after = term.partition("...")
    return [*before, *(str(n) for n in reversed(range(hidden if dots else 0))), *after]


def _contract(
    a: _Labelled, b: _Labelled, kept: Collection[str], sizes: Mapping[str, Size]
) -> _Labelled:
    a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = batch + rows + columns
    if not inner:
        return _Labelled(multiply(a.arranged(labels), b.arranged(labels)), labels)

    def matrices(x: _Labelled, down: list[str], across: list[str]) -> Tensor:
        groups = [*([label] for label in batch), down, across]
        shape = [product([sizes[label] for label in group]) for group in groups]
        return reshape(x.arranged(batch + down + across), shape)

    out = matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    return _Labelled(reshape(out, [sizes[label] for label in labels]), labels)


@operator("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, name = left.split(","), f"the equation {quote(equation)}"
    expect(all(re.fullmatch(_TERM, term) for term in (*terms, right)), f"{name} is malformed")
    expect(len(terms) == len(inputs), f"{name} has {len(terms)} terms for {len(inputs)} inputs")
    numeric(*inputs)
    sizes: dict[str, Size] = {}
    operands = []
    for term, x in zip(terms, inputs, strict=True):
        labels = _labels(term, x.rank - len(term) + 3)
        expect(len(labels) == x.rank, f"the term {quote(term)} does not fit {x}")
        own: dict[str, Size] = {}
        for label, size in zip(labels, x.shape, strict=True):
            expect(own.setdefault(label, size) == size, f"{x} has no diagonal {quote(term)}")
            (sizes[label],) = broadcast_shapes([sizes.get(label, 1)], [size])
        # Without its axes of length 1, an operand broadcasts by lacking their labels.
        distinct = [label for label, size in own.items() if size != 1]
        operands.append(_Labelled(_Labelled(x, labels).arranged(distinct), distinct))
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1))
    wanted = _labels(right, sum(map(str.isdigit, sizes)))
    expect(
        len(set(wanted)) == len(wanted) and sizes.keys() >= set(wanted),
        f"the output of {name} repeats a label, or has one that no input has",
    )

    def kept(pair: tuple[int, int]) -> set[str]:
        others = (x.labels for number, x in enumerate(operands) if number not in pair)
        return set(wanted).union(*others)

    def cost(pair: tuple[int, int]) -> int:
        labels = {label for number in pair for label in operands[number].labels} & kept(pair)
        return hint(product([sizes[label] for label in labels]))

    while len(operands) > 1:
        first, second = pair = min(itertools.combinations(range(len(operands)), 2), key=cost)
        operands[first] = _contract(operands[first], operands[second], kept(pair), sizes)
        del operands[second]
    return operands[0].summed(wanted).arranged(wanted)
