"""Operators that repeat a subgraph. The body is a compiled program; Python calls it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lanewise.dtypes import BOOL, FLOAT32, INT64, Array
from lanewise.graph import interrupts, known
from lanewise.graph.known import Item
from lanewise.graph.plan import current
from lanewise.graph.tensor import Tensor
from lanewise.model.graph import Graph, Port
from lanewise.model.limits import check_memory
from lanewise.ops.checks import expect
from lanewise.ops.registry import operator

_ARRAY_BYTES = 200  # what Python needs to hold one


def _runner(body: Graph, inputs: int, outputs: int) -> Callable[..., list[Any]]:
    """A function that runs the body, which must have this many inputs and outputs."""
    expect(
        (len(body.inputs), len(body.outputs)) == (inputs, outputs),
        f"its body must have {inputs - body.captures} inputs and {outputs} outputs, but has "
        f"{len(body.inputs) - body.captures} and {len(body.outputs)}",
    )
    subprogram = current().subprogram
    assert subprogram is not None
    # Exporters declare the first iteration's shapes, which need not hold for the later ones.
    run = subprogram(replace(body, inputs=tuple(Port(port.name) for port in body.inputs)))

    def iteration(*values: Any) -> list[Any]:
        interrupts.check()
        return run(*values)

    return iteration


class _Rows(list[Sequence[Any]]):
    """Each iteration's outputs, kept within a memory allowance."""

    def __init__(self, allowance: int) -> None:
        self._allowance, self._held = allowance, 0

    def keep(self, row: Sequence[Any]) -> None:
        if row:
            self._held += sum(getattr(part, "nbytes", 0) + _ARRAY_BYTES for part in row)
            check_memory(self._held, self._allowance, "keeping its scan outputs")
            self.append(row)


def _stacked(steps: Sequence[Any], port: Port) -> Array:
    """One output of all the iterations. Without any, its declaration gives dtype and shape."""
    if not steps:
        shape = [size if isinstance(size, int) else 0 for size in port.shape or ()]
        return np.empty((0, *shape), (port.dtype or FLOAT32).numpy)
    expect(all(isinstance(step, np.ndarray) for step in steps), "a scan output is not a tensor")
    kinds = sorted(
        {f"{dtype}{list(shape)}" for dtype, shape in {(s.dtype, s.shape) for s in steps}}
    )
    expect(len(kinds) == 1, f"a scan output changes between iterations: {', '.join(kinds[:3])}")
    return np.array(steps)


def _columns(rows: Sequence[Sequence[Any]], ports: Sequence[Port]) -> list[Array]:
    return [_stacked([row[number] for row in rows], port) for number, port in enumerate(ports)]


def _holds(condition: Any) -> bool:
    flag = condition.item() if isinstance(condition, np.ndarray) and condition.size == 1 else None
    expect(type(flag) is bool, "the condition must be one bool")
    return bool(flag)


@operator("Loop", pure=False)
def loop(
    trips: Tensor | None = None,
    condition: Tensor | None = None,
    *values: Item,
    body: Graph,
    outputs: int,
) -> tuple[Item, ...]:
    carried = len(values) - body.captures
    expect(outputs >= carried, f"it carries {carried} values, but has {outputs} outputs")
    run, tested = _runner(body, 2 + len(values), 1 + outputs), condition is not None
    allowance = current().allowance
    if trips is not None:
        expect(trips.dtype is INT64 and trips.size == 1, f"the trip count cannot be {trips}")

    def iterate(count: Array | None, going: Array, *given: Any) -> list[Any]:
        state, around, rows = list(given[:carried]), given[carried:], _Rows(allowance)
        for number in itertools.count() if count is None else range(count.item()):
            if tested and not _holds(going):
                break
            going, *made = run(np.array(number, np.int64), going, *state, *around)
            state = made[:carried]
            rows.keep(made[carried:])
        return state + _columns(rows, body.outputs[1 + carried :])

    return tuple(known.on_host(iterate, trips, condition or known.constant(True, BOOL), *values))


def _for_each(listed: Sequence[int], count: int, name: str) -> Sequence[int]:
    expect(len(listed) in (0, count), f"{name} {list(listed)} must have {count} entries")
    return listed or [0] * count


def _directed(x: Tensor, backwards: int) -> Tensor:
    return x.slice(0, x.shape[0] - 1, x.shape[0], -1) if backwards and not x.is_empty else x


@operator("Scan", pure=False)
def scan(
    *values: Item | None,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
    batched: bool = False,
    outputs: int,
) -> tuple[Item, ...]:
    """In opset 8 it is `batched`: every tensor has a batch axis first, and lengths come first."""
    lengths, values = (values[0], values[1:]) if batched else (None, values)
    own = [x for x in values[: len(values) - body.captures] if isinstance(x, Tensor)]
    carried = len(own) - num_scan_inputs
    expect(len(own) + body.captures == len(values), "its inputs must be tensors")
    expect(0 <= carried <= min(outputs, len(own) - 1), f"it cannot scan {num_scan_inputs} inputs")
    run, allowance = _runner(body, len(values), outputs), current().allowance
    backwards = _for_each(scan_input_directions or directions, num_scan_inputs, "directions")

    def iterate(state: list[Any], scanned: list[Array], around: list[Any]) -> list[Any]:
        rows = _Rows(allowance)
        scanned = [x[::-1] if b else x for x, b in zip(scanned, backwards, strict=True)]
        for step in range(len(scanned[0])):
            made = run(*state, *(x[step, ...] for x in scanned), *around)
            state = made[:carried]
            rows.keep(made[carried:])
        return state + _columns(rows, body.outputs[carried:])

    around = list(values[len(own) :])
    if batched:
        return _scan_batch(iterate, lengths, own[:carried], own[carried:], around, body)
    axes = _for_each(scan_input_axes, num_scan_inputs, "scan_input_axes")
    scanned = [x.move_axis(x.axis(axis), 0) for x, axis in zip(own[carried:], axes, strict=True)]
    expect(all(x.shape[0] == scanned[0].shape[0] for x in scanned), f"{scanned} differ in length")
    made = known.on_host(iterate, [*own[:carried]], [*scanned], around)
    placements = zip(
        made[carried:],
        _for_each(scan_output_directions, outputs - carried, "scan_output_directions"),
        _for_each(scan_output_axes, outputs - carried, "scan_output_axes"),
        strict=True,
    )
    return *made[:carried], *(_directed(x, b).move_axis(0, x.axis(a)) for x, b, a in placements)


def _scan_batch(
    iterate: Callable[..., list[Any]],
    lengths: Item,
    state: list[Tensor],
    scanned: list[Tensor],
    around: list[Item],
    body: Graph,
) -> tuple[Item, ...]:
    shape = scanned[0].shape[:2]
    expect(
        len(shape) == 2
        and all(x.shape[:2] == shape for x in scanned)
        and all(x.shape[:1] == shape[:1] for x in state),
        f"{state} and {scanned} differ in batch size or length",
    )
    if lengths is not None:
        fits = isinstance(lengths, Tensor) and lengths.dtype is INT64 and lengths.shape == shape[:1]
        expect(fits, f"sequence_lens {lengths} must have an int64 for each of the batch")

    allowance = current().allowance

    def each(counts: Array | None, state: list[Array], scanned: list[Array], around: Any) -> Any:
        rows, (batch, longest) = _Rows(allowance), scanned[0].shape[:2]
        for item in range(batch):
            count = longest if counts is None else counts[item]
            expect(0 <= count <= longest, f"the length {count} is not between 0 and {longest}")
            made = iterate(
                [x[item, ...] for x in state], [x[item, :count] for x in scanned], around
            )
            tails = (np.zeros((longest - count, *x.shape[1:]), x.dtype) for x in made[len(state) :])
            padded = map(np.concatenate, zip(made[len(state) :], tails, strict=True))
            rows.keep([*made[: len(state)], *padded])
        return _columns(rows, body.outputs)

    return tuple(known.on_host(each, lengths, [*state], [*scanned], around))


@operator("SequenceMap", pure=False)
def sequence_map(
    sequence: list[Tensor], *values: Item, body: Graph, outputs: int
) -> tuple[Item, ...]:
    run, own = _runner(body, 1 + len(values), outputs), 1 + len(values) - body.captures
    lengths = {len(x) for x in (sequence, *values)[:own] if isinstance(x, list)}
    expect(len(lengths) == 1, f"its sequences have the lengths {sorted(lengths)}")

    allowance = current().allowance

    def iterate(*given: Any) -> list[Any]:
        rows = _Rows(allowance)
        for step in range(len(given[0])):
            items = (x[step] if isinstance(x, list) else x for x in given[:own])
            rows.keep(run(*items, *given[own:]))
        return [[row[number] for row in rows] for number in range(outputs)]

    return tuple(known.on_host(iterate, [*sequence], *values))
