"""What a profile rates a step against, and how it is shown."""

import numpy as np
from rich.console import Console

from lanewise.graph.known import constant
from lanewise.jit.module import Arithmetic
from lanewise.jit.targets import host
from lanewise.kernels.product.dots import pair_lanes
from lanewise.ops.products import matmul, matmul_integer
from lanewise.profiling import peak, recorder, report
from lanewise.runtime.planner import compiled
from lanewise.runtime.settings import Settings


def test_a_product_is_rated_by_its_own_arithmetic(monkeypatch, rng):
    rates = {kind: 10.0**n for n, kind in enumerate(Arithmetic)}
    monkeypatch.setattr(peak, "flops_per_second", lambda _, kind: rates[kind])
    monkeypatch.setattr(peak, "bytes_per_second", lambda *_: np.inf)
    w = rng.integers(-9, 9, (64, 40), np.int8)
    for multiply, dtype in [(matmul, np.float32), (matmul_integer, np.int8)]:
        settings, x = Settings(1), np.ones((20, 64), dtype)
        call = compiled(lambda x: multiply(x, constant(w.astype(dtype))), settings).call
        with recorder.recording(settings) as events:
            call(x)
        in_groups = dtype is np.int8 and (pair_lanes(host()) or host().has("neon"))
        kind = Arithmetic.INT8 if in_groups else Arithmetic.FLOAT32
        (row,) = report.rows([event for event in events if event.flops], 1, "kernel")
        assert np.isclose(row.of_peak * row.seconds, 2 * 20 * 64 * 40 / rates[kind])
        assert kind in report.peaks(events, 1)


def test_a_row_is_one_line_of_a_narrow_terminal(monkeypatch):
    monkeypatch.setattr(peak, "bytes_per_second", lambda *_: 1e10)
    name = 'MatMul node "/encoder/layer.11/attention/output/dense/[bold]/query"'
    row = report.Row(name, 3, 1e-3, 1.0, 123.4e9, 5e9, 0.9)

    def lines(width):
        console = Console(width=width, color_system=None)
        with console.capture() as shown:
            console.print(report.table([row], {Arithmetic.FLOAT32: 1e11}, 1, 5))
        return shown.get().splitlines()

    narrow = lines(80)
    assert max(map(len, narrow)) <= 80
    assert narrow[2].split()[0] == "MatMul"
    assert narrow[2].split()[-7:] == ["3", "1", "ms", "100.0%", "123.4", "5.0", "90%"]
    assert '[bold]/query"' in narrow[2]
    assert name.removeprefix("MatMul node") in lines(200)[2]
