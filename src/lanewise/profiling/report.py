"""A profile as rows of figures, and as a table."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from lanewise.jit.module import Arithmetic
from lanewise.profiling import peak
from lanewise.profiling.recorder import Event

Grouping = Literal["node", "operator", "kernel"]

_NAMES: dict[Grouping, Callable[[Event], str]] = {
    "node": lambda event: event.label,
    "operator": lambda event: event.label.partition(" ")[0],
    "kernel": lambda event: f"{event.label.partition(' ')[0]}: {event.kernel_name}",
}


@dataclass(frozen=True)
class Row:
    name: str
    steps: int
    seconds: float
    share: float
    flops_per_second: float
    bytes_per_second: float
    of_peak: float  # the time that arithmetic or reading alone would take, over the time taken


def _floor(event: Event, threads: int) -> float:
    reading = event.bytes_moved / peak.bytes_per_second(threads, event.bytes_moved)
    return max(event.flops / peak.flops_per_second(threads, event.arithmetic), reading)


def peaks(events: Sequence[Event], threads: int) -> dict[Arithmetic, float]:
    """The most FLOP/s in float32, and in each other arithmetic that these steps use."""
    used = {Arithmetic.FLOAT32, *(event.arithmetic for event in events)}
    return {kind: peak.flops_per_second(threads, kind) for kind in Arithmetic if kind in used}


def rows(events: Sequence[Event], threads: int, by: Grouping) -> list[Row]:
    """The slowest first."""
    groups = defaultdict(list)
    for event in events:
        groups[_NAMES[by](event)].append(event)
    total = sum(event.seconds for event in events)

    def row(name: str, group: list[Event]) -> Row:
        figures = [(e.seconds, e.flops, e.bytes_moved, _floor(e, threads)) for e in group]
        seconds, *amounts = map(sum, zip(*figures, strict=True))
        return Row(name, len(group), seconds, seconds / total, *(a / seconds for a in amounts))

    return sorted((row(*item) for item in groups.items()), key=lambda row: -row.seconds)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.{3 if seconds * scale < 999 else 4}g} {unit}"


@dataclass(frozen=True)
class _OneLine:
    """A name that loses its middle where it does not fit: both its ends tell nodes apart."""

    text: str

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, cell_len(self.text))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        text, room = self.text, options.max_width
        if len(text) > room:
            head = room // 3
            text = f"{text[:head]}…{text[len(text) - (room - head - 1) :]}"
        yield Text(text, no_wrap=True, overflow="ellipsis")


def table(
    profile: Sequence[Row], rates: Mapping[Arithmetic, float], threads: int, most: int
) -> Table:
    """`rates` are the `peaks`."""
    steps, seconds = sum(row.steps for row in profile), sum(row.seconds for row in profile)
    limits = [f"{rate / 1e9:.0f} GFLOP/s in {kind}" for kind, rate in rates.items()]
    caption = (
        f"{duration(seconds)} in {steps} steps. Peak on {threads} thread{'s' * (threads > 1)}: "
        f"{', '.join(limits)}, {peak.bytes_per_second(threads) / 1e9:.0f} GB/s from memory."
    )
    shown = Table(box=box.SIMPLE_HEAD, caption=caption, show_edge=False, padding=(0, 0, 0, 1))
    shown.add_column()
    for heading in ("Steps", "Time", "Share", "GFLOP/s", "GB/s", "Of peak"):
        shown.add_column(heading, justify="right", no_wrap=True)
    for row in profile[:most]:
        shown.add_row(
            _OneLine(row.name.replace(' node "', ' "', 1)),
            str(row.steps),
            duration(row.seconds),
            f"{row.share:.1%}",
            f"{row.flops_per_second / 1e9:.1f}" if row.flops_per_second else "",
            f"{row.bytes_per_second / 1e9:.1f}",
            f"{row.of_peak:.0%}",
        )
    return shown
