"""Attention whose scores and weights are reshaped, transposed and masked at random."""

import numpy as np
import pytest
from support.helpers import model
from support.rewriting import loaded, rewritten


class Graph:
    """Nodes, with their values in float64."""

    def __init__(self, rng):
        self.rng, self.lines, self.feeds, self.constants = rng, [], {}, {}

    def fed(self, *shape):
        self.feeds[name := f"x{len(self.feeds)}"] = self.rng.standard_normal(shape, np.float32)
        return name, self.feeds[name].astype(float)

    def node(self, text, value):
        self.lines.append(f"t{len(self.lines)} = {text}")
        return f"t{len(self.lines) - 1}", value

    def moved(self, name, x):
        choice, axis = self.rng.integers(4), self.rng.integers(x.ndim)
        if choice == 0:
            order = self.rng.permutation(x.ndim).tolist()
            return self.node(f"Transpose<perm={order}>({name})", x.transpose(order))
        shape = list(x.shape)
        if choice == 1 and 2 < x.ndim > axis + 1:
            shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
        elif choice == 2:
            part = self.rng.choice([n for n in (1, 2, 3) if shape[axis] % n == 0])
            shape[axis : axis + 1] = [part, shape[axis] // part]
        self.constants[listed := f"c{len(self.constants)}"] = np.array(shape)
        return self.node(f"Reshape({name}, {listed})", x.reshape(shape))

    def broadcasting(self, shape):
        """A shape that broadcasts with this one, and may grow it."""
        sizes = [self.rng.choice([1, n if n > 1 else 2], p=[0.4, 0.6]) for n in shape]
        return sizes[self.rng.integers(len(sizes) + 1) :]


def attention(rng):
    g = Graph(rng)
    *batch, rows, depth, columns = rng.choice([1, 2, 4, 6], rng.integers(3, 6))
    (q, a), (k, b) = g.fed(*batch, rows, depth), g.fed(*g.broadcasting(batch), depth, columns)
    name, x = g.node(f"MatMul({q}, {k})", a @ b)
    for _ in range(rng.integers(4)):
        if rng.integers(3):
            name, x = g.moved(name, x)
        else:
            other, mask = g.fed(*g.broadcasting(x.shape))
            name, x = g.node(f"Add({other}, {name})", x + mask)
    axis = -1 - (rng.random() < 0.3)
    name, x = g.node(
        f"Softmax<axis={axis}>({name})", np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    )
    for _ in range(rng.integers(2)):
        name, x = g.moved(name, x)
    width, batch = rng.choice([1, 5]), g.broadcasting(x.shape[:-2])
    v, c = g.fed(*batch, *((x.shape[-1], width) if axis == -1 else (width, x.shape[-2])))
    last = f"MatMul({name}, {v})" if axis == -1 else f"MatMul({v}, {name})"
    ports = ", ".join(f"float{list(x.shape) or ''} {name}" for name, x in g.feeds.items())
    text = f"g ({ports}) => (float[] y) {{ {' '.join(g.lines)} y = {last} }}"
    return model(text, 20, **g.constants), g.feeds, x @ c if axis == -1 else c @ x


@pytest.mark.parametrize("count", [15, pytest.param(150, marks=pytest.mark.slow)])
def test_fused_or_not_the_answer_is_the_same(count):
    fused = 0
    for seed in range(count):
        content, feeds, expected = attention(np.random.default_rng([count, seed]))
        rules, (y,) = rewritten(loaded(content), feeds)
        np.testing.assert_allclose(y, expected, 2e-5, 2e-5, err_msg=f"seed {seed}")
        fused += "attention" in rules
    assert count / 3 < fused < count
