"""Damaged ONNX models and inputs."""

import contextlib
import math
import random
import re

import numpy as np
import onnx
from onnx import AttributeProto, defs, helper, numpy_helper

import lanewise as lw
from fuzzing import damage, guards

WORDS = """SAME_UPPER SAME_LOWER VALID NOTSET reflect edge wrap constant linear cubic nearest
bidirectional reverse add mul max none mean sum align_corners tf_crop_and_resize asymmetric CRD
border reflection not_larger Relu LEFT ii->i ...,... ->"""
_RANDOM = re.compile(rb"Random|Bernoulli|Multinomial|Dropout")
OPERATORS = sorted({schema.name for schema in defs.get_all_schemas() if not schema.domain})


def _graphs(graph):
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from _graphs(attribute.g)


def _replace(field, items):
    del field[:]
    field.extend(items)


class Mutant:
    def __init__(self, rng, content, feeds):
        self.rng, self.model, self.feeds = rng, onnx.load_from_string(content), dict(feeds)
        self.graphs = list(_graphs(self.model.graph))
        self.nodes = [node for graph in self.graphs for node in graph.node]

    def _pick(self, items):
        items = list(items)
        if not items:
            raise LookupError
        return self.rng.choice(items)

    def _array_input(self):
        ports = self.model.graph.input
        return self._pick(p for p in ports if isinstance(self.feeds.get(p.name), np.ndarray))

    def attribute(self):
        rng, node = self.rng, self._pick(self.nodes)
        if defs.has(node.op_type) and rng.random() < 0.5:
            name, declared = self._pick(sorted(defs.get_schema(node.op_type).attributes.items()))
            if all(name != attribute.name for attribute in node.attribute):
                node.attribute.add(name=name, type=int(declared.type))
                if node.attribute[-1].type == AttributeProto.INTS:
                    node.attribute[-1].ints.extend([1] * rng.choice([1, 2, 2, 4]))
        chosen = self._pick(node.attribute)
        if rng.random() < 0.1:
            node.attribute.remove(chosen)
        elif rng.random() < 0.1:
            other = rng.choice([2, 2.5, "two", [1, 2], [0.5, 2.0], ["two"]])
            chosen.CopyFrom(helper.make_attribute(chosen.name, other))
        elif chosen.type == AttributeProto.INT:
            chosen.i = damage.integer(rng, chosen.i)
        elif chosen.type == AttributeProto.FLOAT:
            chosen.f = rng.choice(damage.FLOATS)
        elif chosen.type == AttributeProto.STRING:
            spoilt = damage.content(rng, chosen.s)
            chosen.s = rng.choice([spoilt, *[rng.choice(WORDS.split()).encode()] * 3])
        elif chosen.type == AttributeProto.TENSOR:
            self._change_tensor(chosen.t)
        elif chosen.type == AttributeProto.STRINGS:
            words = damage.listed(rng, chosen.strings, lambda _: rng.choice(WORDS.split()).encode())
            _replace(chosen.strings, words)
        else:
            field = chosen.floats if chosen.type == AttributeProto.FLOATS else chosen.ints
            _replace(field, damage.listed(rng, field, lambda old: damage.number(rng, old)))

    def _change_tensor(self, tensor):
        rng = self.rng
        if rng.random() < 0.8:
            changed = damage.tensor(rng, numpy_helper.to_array(tensor))
            tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
        elif rng.random() < 0.6:
            _replace(tensor.dims, damage.listed(rng, tensor.dims, lambda n: damage.integer(rng, n)))
        elif rng.random() < 0.5:
            tensor.data_type = rng.randrange(30)
        else:
            tensor.raw_data = damage.content(rng, tensor.raw_data)

    def weight(self):
        self._change_tensor(self._pick(t for graph in self.graphs for t in graph.initializer))

    def feed(self):
        port = self._array_input()
        array = self.feeds[port.name] = damage.tensor(self.rng, self.feeds[port.name])
        if port.type.HasField("tensor_type") and array.dtype.kind in "iufb":
            port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(array.dtype)

    def length(self):
        """One length changes in all the inputs, so that they still fit each other."""
        old = self._pick(self.feeds[self._array_input().name].shape)
        new = self.rng.choice([0, 0, 1, 1, 2, old + 1, 17, 33])
        for name, array in self.feeds.items():
            if isinstance(array, np.ndarray) and array.size:
                sizes = [new if size == old else size for size in array.shape]
                self.feeds[name] = (
                    np.resize(array, sizes) if math.prod(n or 1 for n in sizes) < 1 << 16 else array
                )

    def alike(self):
        """All inputs of one rank or dtype change in one way, so that they still fit each other."""
        old, rng = self.feeds[self._array_input().name], self.rng
        index = rng.choice([(0,) * old.ndim + (...,), (0, ...), (..., 0), None, (..., None)])
        dtype = rng.choice([None, rng.choice(damage.DTYPES)])
        for port in self.model.graph.input:
            array = self.feeds.get(port.name)
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "iufb":
                continue
            if dtype and array.dtype == old.dtype:
                with np.errstate(all="ignore"):
                    self.feeds[port.name] = array = array.astype(dtype)
                port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            elif not dtype and array.ndim == old.ndim:
                self.feeds[port.name] = array[index].copy()

    def freeze(self):
        port, graph = self._array_input(), self.model.graph
        graph.initializer.append(numpy_helper.from_array(self.feeds.pop(port.name), port.name))
        graph.input.remove(port)

    def wiring(self):
        rng, node = self.rng, self._pick(self.nodes)
        names = ["", *(name for other in self.nodes for name in (*other.input, *other.output))]
        if rng.random() < 0.75:
            _replace(node.input, damage.listed(rng, node.input, lambda _: rng.choice(names)))
        else:
            node.output.append(rng.choice(["", "extra"]))
            _replace(node.output, damage.listed(rng, node.output, lambda old: old and "extra"))

    def operator(self):
        node = self._pick(self.nodes)
        node.op_type, node.domain = self.rng.choice(OPERATORS), ""
        known = defs.get_schema(node.op_type).attributes
        _replace(node.attribute, [a for a in node.attribute if a.name in known])

    def opset(self):
        self._pick(self.model.opset_import).version = self.rng.randrange(5, 30)

    def mutate(self):
        ways = [self.attribute] * 6 + [self.feed] * 6 + [self.weight] * 3 + [self.freeze] * 2
        ways += (
            [self.length] * 2 + [self.alike] * 4 + [self.wiring] * 2 + [self.operator, self.opset]
        )
        for _ in range(10):
            # This model has nothing of that kind, or an earlier change has spoilt it.
            with contextlib.suppress(
                LookupError, ValueError, TypeError, OverflowError, MemoryError, NotImplementedError
            ):
                return self.rng.choice(ways)()
        return None


def mutant(seeds, number):
    """A model, and the inputs for two runs."""
    rng = random.Random(number)
    made = Mutant(rng, *damage.seed_for(seeds, number))
    for _ in range(rng.choice([1, 1, 2, 2, 3])):
        made.mutate()
    # Sizes that are arguments keep the kernels few, and the cases quick.
    for port in made.model.graph.input:
        if port.type.HasField("tensor_type"):
            port.type.tensor_type.ClearField("shape")
    content, first = made.model.SerializeToString(), dict(made.feeds)
    with contextlib.suppress(LookupError, ValueError):
        rng.choice([made.feed, made.length])()
    return damage.content(rng, content) if rng.random() < 0.15 else content, [first, made.feeds]


def _bits(value):
    if isinstance(value, np.ndarray):
        elements = value.tolist() if value.dtype == object else value.tobytes()
        return value.dtype, value.shape, elements
    return value and [_bits(item) for item in value]


def _outcome(session, feeds):
    try:
        return _bits(session.run(None, {name: guards.guarded(v) for name, v in feeds.items()}))
    except lw.LimitError:
        raise
    except lw.LanewiseError:
        return None


def run(seeds, number):
    """The second inputs must get the same from a used session as from a new one."""
    content, (first, second) = mutant(seeds, number)
    used = lw.InferenceSession(content)
    used.run(None, {name: guards.guarded(value) for name, value in first.items()})
    outcome = _outcome(used, second)
    if not _RANDOM.search(content):
        guards.state.junk ^= 0xFF
        assert outcome == _outcome(lw.InferenceSession(content), second), "a new session differs"
