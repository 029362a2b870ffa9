"""Random nests of If, Loop and Scan, with sequences and sizes that come from data.

Every value is a list of small whole numbers, so the answers are exact. Each piece of a model is
made together with the Python that computes it, which is the oracle.
"""

import itertools
import random

import numpy as np
from support.helpers import model

from fuzzing import guards
from lanewise.formats import files
from lanewise.runtime import interrupts
from lanewise.runtime.settings import Settings
from lanewise.session.loaded import LoadedModel

CONSTANTS = {"zero": 0, "one": 1, "three": 3, "seven": 7, "front": [0], "flat": [-1], "nine": [9]}
CONSTANTS |= {"five": [5], "yes": True}

# The nodes that make {y} from {a} and {b}, and the same in NumPy. Other names start with {y}.
LEAVES = [
    ("{y} = Sub(three, {a})", lambda a, b: 3 - a),
    (
        "{y}s = ReduceSum({b}) {y}t = Add({a}, {y}s) {y} = Mod({y}t, seven)",
        lambda a, b: (a + b.sum()) % 7,
    ),
    (
        "{y}c = Concat<axis=0>({a}, {b}) {y} = Slice({y}c, front, nine)",
        lambda a, b: np.append(a, b)[:9],
    ),
    ("{y} = Concat<axis=0>({a}, five)", lambda a, b: np.append(a, 5)),
    ("{y}m = Greater({a}, one) {y} = Compress({a}, {y}m)", lambda a, b: a[a > 1]),
    (
        "{y}s = ReduceSum({b}) {y}k = Mod({y}s, three) {y} = Slice({a}, {y}k, nine)",
        lambda a, b: a[b.sum() % 3 : 9],
    ),
    (
        "{y}s = ReduceSum<keepdims=0>({a}) {y}k = Mod({y}s, seven) {y} = Range(zero, {y}k, one)",
        lambda a, b: np.arange(a.sum() % 7),
    ),
    (
        "{y}c = Concat<axis=0>({a}, five, five) {y}s = ReduceSum({b}) {y}k = Mod({y}s, three) "
        "{y}, {y}i = TopK({y}c, {y}k)",
        lambda a, b: np.sort(np.append(a, [5, 5]))[::-1][: b.sum() % 3],
    ),
    (
        "{y}c = Concat<axis=0>({a}, five) {y}s = ReduceSum({b}) {y}v = Mod({y}s, seven) "
        "{y} = ScatterElements({y}c, front, {y}v)",
        lambda a, b: np.append(b.sum() % 7, np.append(a, 5)[1:]),
    ),
    ("{y} = Identity({a})", lambda a, b: a),
]


class _Generator:
    """Each method gives nodes, the names that they make, and a function that adds their values."""

    def __init__(self, seed):
        self.random, self._numbers = random.Random(seed), itertools.count()

    def name(self):
        return f"v{next(self._numbers)}_"

    def nodes(self, visible, depth, count):
        texts, actions, visible = [], [], list(visible)
        for _ in range(count):
            nests = [self.branch, self.loop, self.loop, self.scan, self.sequence]
            make = self.random.choice(nests) if depth and self.random.random() < 0.6 else self.leaf
            text, made, action = make(visible, depth - 1)
            texts, actions, visible = [*texts, text], [*actions, action], visible + made
        return " ".join(texts), visible, lambda values: [action(values) for action in actions]

    def pick(self, visible):
        return self.random.choice(visible + visible[-2:] * 2)

    def leaf(self, visible, _):
        (text, function), y = self.random.choice(LEAVES), self.name()
        a, b = self.pick(visible), self.pick(visible)
        return text.format(y=y, a=a, b=b), [y], lambda v: v.update({y: function(v[a], v[b])})

    def body(self, visible, depth, outputs):
        text, visible, action = self.nodes(visible, depth, self.random.randint(0, 2))
        pairs = [(self.name(), self.pick(visible)) for _ in range(outputs)]
        text += "".join(f" {name} = Identity({source})" for name, source in pairs)
        return text, [name for name, _ in pairs], lambda v: action(v) * 0 + [v[s] for _, s in pairs]

    def branch(self, visible, depth):
        a, y, z = self.pick(visible), self.name(), self.name()
        arms = [self.body(visible, depth, 2) for _ in range(2)]
        then, otherwise = (f"b () => ({', '.join(names)}) {{ {text} }}" for text, names, _ in arms)
        measure, count = self.random.choice([("ReduceSum<keepdims=0>", np.sum), ("Size", len)])
        text = f"""{y}s = {measure}({a}) {y}k = Mod({y}s, three) {y}c = Less({y}k, one)
            {y}, {z} = If<then_branch = {then}, else_branch = {otherwise}>({y}c)"""
        return (
            text,
            [y, z],
            lambda v: v.update(zip((y, z), arms[int(count(v[a]) % 3 > 0)][2](v), strict=True)),
        )

    def loop(self, visible, depth):
        trips, *firsts = (self.pick(visible) for _ in range(3))
        i, p, q, y, z, rows = (self.name() for _ in range(6))
        body, (r, s), step = self.body([*visible, i, p, q], depth, 2)
        is_tested = self.random.random() < 0.5
        text = f"""{y}s = ReduceSum<keepdims=0>({trips}) {y}n = Mod({y}s, three)
            {y}, {z}, {rows}m = Loop<body = b (int64 {i}n, bool {i}c, {p}, {q})
                => ({i}d, {r}, {s}, {i}r) {{
                {i} = Unsqueeze({i}n, front) {body} {i}t = ReduceSum({r})
                {i}r = Concat<axis=0>({i}t, {i}) {i}d = Less({i}t, nine)
            }}>({y}n, {"yes" if is_tested else '""'}, {", ".join(firsts)})
            {rows} = Reshape({rows}m, flat)"""

        def action(v):
            state, kept = [v[name] for name in firsts], []
            for number in range(v[trips].sum() % 3):
                state = step(v | {i: np.array([number]), p: state[0], q: state[1]})
                kept += [state[0].sum(), number]
                if is_tested and kept[-2] >= 9:
                    break
            v.update({y: state[0], z: state[1], rows: np.array(kept, np.int64)})

        return text, [y, z, rows], action

    def scan(self, visible, depth):
        x, first, backwards = self.pick(visible), self.pick(visible), self.random.randint(0, 1)
        e, p, y, rows = (self.name() for _ in range(4))
        body, (r,), step = self.body([*visible, e, p], min(depth, 1), 1)
        text = f"""{y}x = Slice({x}, front, five)
            {y}, {rows} = Scan<num_scan_inputs = 1, scan_input_directions = [{backwards}],
            body = b ({p}, {e}s) => ({r}, int64 {e}r) {{ {e} = Unsqueeze({e}s, front) {body}
                {e}r = ReduceSum<keepdims=0>({r}) }}>({first}, {y}x)"""

        def action(v):
            state, kept = v[first], []
            for element in v[x][:5][:: 1 - 2 * backwards]:
                (state,) = step(v | {e: np.array([element]), p: state})
                kept.append(state.sum())
            v.update({y: state, rows: np.array(kept, np.int64)})

        return text, [y, rows], action

    def sequence(self, visible, depth):
        a, b, e, y = self.pick(visible), self.pick(visible), self.name(), self.name()
        body, (r,), step = self.body([*visible, e], min(depth, 1), 1)
        at_end, erases = (self.random.random() < 0.5 for _ in range(2))
        text = f"""{y}l = SequenceConstruct({a}, {b}) {y}s = ReduceSum<keepdims=0>({a})
            {y}n = Mod({y}s, three) {y}m = Loop<body = b (int64 {e}i, bool {e}c, {e}l)
                => ({e}d, {e}m) {{ {e}d = Identity({e}c) {e} = SequenceAt({e}l, {e}i) {body}
                {e}m = SequenceInsert({e}l, {r}{"" if at_end else f", {e}i"}) }}>({y}n, "", {y}l)
            {y}k = Sub({y}n, one)
            {y}e = {f"SequenceErase({y}m, {y}k)" if erases else f"Identity({y}m)"}
            {y} = ConcatFromSequence<axis=0>({y}e)"""

        def action(v):
            items, count = [v[a], v[b]], v[a].sum() % 3
            for number in range(count):
                items.insert(len(items) if at_end else number, *step(v | {e: items[number]}))
            if erases:
                del items[count - 1]
            v[y] = np.concatenate(items)

        return text, [y], action


def generate(number):
    """A model of `x` and `w`, its outputs' names, and what adds their values to a dict."""
    text, visible, action = _Generator(number).nodes(["x", "w"], 2, 3)
    outputs = visible[-3:]
    header = f"g (int64[N] x, int64[3] w) => ({', '.join(outputs)})"
    return model(f"{header} {{ {text} }}", 21, **CONSTANTS), outputs, action


def run(number):
    (content, outputs, action), rng = generate(number), np.random.default_rng(number)
    guards.state.rooms = number % 3 > 0
    loaded = LoadedModel(files.load(content), Settings(2, optimise=number % 7 > 0))
    for length in (4, 0, 5, 1, 4):
        values = {"x": rng.integers(0, 7, length), "w": rng.integers(0, 7, 3)}
        feeds = {name: guards.guarded(array) for name, array in values.items()}
        with interrupts.checking(lambda: None):  # these loops end, but planning them takes time
            try:
                answers = loaded.run(None, feeds)
            except Exception as error:
                raise AssertionError(f"a valid model fails: {error!r}") from error
        action(values)
        for name, answer in [*zip(outputs, answers, strict=True), *feeds.items()]:
            assert answer.dtype == np.int64, name
            assert answer.tolist() == values[name].tolist(), f"{name} for length {length}"
