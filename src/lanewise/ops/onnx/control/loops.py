"""The pieces that the compiler builds If, Loop, Scan and SequenceMap from."""

from collections.abc import Sequence
from typing import Any

from lanewise.dtypes import BOOL, INT64
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise, reshape
from lanewise.graph.known import Item
from lanewise.graph.sequences import count_of
from lanewise.graph.tensor import Ragged, Tensor
from lanewise.model.graph import Port
from lanewise.ops.checks import expect
from lanewise.ops.lengths import lengthened
from lanewise.ops.onnx.control.dry_run import unknown
from lanewise.ops.onnx.control.sequences import sequence_at
from lanewise.ops.onnx.elementwise.logic import less


def _tensor(item: Item, what: str) -> Tensor:
    expect(isinstance(item, Tensor), f"{what} must be a tensor")
    assert isinstance(item, Tensor)
    return item


def truth(condition: Item) -> Tensor:
    flag = _tensor(condition, "the condition")
    expect(flag.size == 1, f"the condition must have one element, but it is {flag}")
    is_number = flag.dtype is BOOL or flag.dtype.is_integer or flag.dtype.is_float
    expect(is_number, f"the condition cannot be {flag}")
    return cast(flag.permute([]), BOOL)


def trip_count(trips: Item) -> Tensor:
    count = _tensor(trips, "the trip count")
    expect(count.dtype is INT64 and count.size == 1, f"the trip count cannot be {count}")
    return count.permute([])


def literal(*, value: int | bool) -> Tensor:
    return known.constant(value, BOOL if isinstance(value, bool) else INT64)


def as_declared(x: Item, *, port: Port) -> Tensor:
    """A counter or a condition, with the rank that the body declares for it."""
    return reshape(_tensor(x, "the condition"), [1] * len(port.shape or ()))


def successor(counter: Tensor) -> Tensor:
    return elementwise(lambda number: number + 1, counter)


def goes_on(counter: Tensor | None, trips: Tensor | None, condition: Item) -> Tensor:
    holds = literal(value=True) if condition is None else truth(condition)
    if counter is None or trips is None:
        return holds
    if known.is_constant(holds):
        return less(counter, trips) if known.array(holds) else holds
    return elementwise(lambda flag, number, limit: flag & (number < limit), holds, counter, trips)


def scan_row(item: Item) -> Tensor:
    return _tensor(item, "a scan output")


def scan_length(*items: Item, axes: Sequence[int]) -> Tensor:
    scanned = [_tensor(item, "each input") for item in items]
    lengths = [x.shape[x.axis(axis)] for x, axis in zip(scanned, axes, strict=True)]
    expect(all(length == lengths[0] for length in lengths), f"{scanned} differ in length")
    return known.from_sizes(lengths[0])


def _directed(x: Tensor, backwards: int) -> Tensor:
    return x.flip(0) if backwards else x


def scan_element(x: Tensor, counter: Tensor, *, axis: int, backwards: int) -> Tensor:
    x = _directed(x.move_axis(x.axis(axis), 0), backwards)
    if x.shape[0] == 0:  # only its shape is asked for
        return unknown(x.dtype, x.shape[1:])
    position = known.scalar(counter, "the counter")
    expect(0 <= position < x.shape[0], f"position {position} lies outside {x}")
    return x.select(0, position)


def scan_output(rows: Tensor, *, axis: int, backwards: int) -> Tensor:
    return _directed(rows, backwards).move_axis(0, rows.axis(axis))


def first_steps(x: Tensor, length: Tensor) -> Tensor:
    """For the Scan of opset 8, where each of the batch has its own length."""
    expect(length.dtype is INT64 and not length.rank, "sequence_lens must be a list of int64")
    count, longest = known.scalar(length, "the length"), x.shape[x.axis(0)]
    expect(0 <= count <= longest, f"the length {count} is not between 0 and {longest}")
    return x.slice(0, 0, count)


def all_steps(rows: Tensor, like: Tensor) -> Tensor:
    return lengthened(rows, 0, like.shape[0])


def map_length(first: Item, *rest: Item) -> Tensor:
    expect(isinstance(first, list | Ragged), "input 0 must be a sequence")
    lengths = [
        len(x) if isinstance(x, list) else count_of(x)
        for x in (first, *rest)
        if isinstance(x, list | Ragged)
    ]
    expect(all(n == lengths[0] for n in lengths), f"its sequences have the lengths {lengths}")
    return known.from_sizes(lengths[0])


def map_element(x: Any, counter: Tensor) -> Item:
    return sequence_at(x, counter) if isinstance(x, list | Ragged) else x
