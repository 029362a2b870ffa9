"""Writes TFLite files, and runs them in Lanewise and in its peers."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
import pytest
from circle_schema.v0_10 import circle

import lanewise as lw


def schema(name):
    """An enum of the schema, or the class that holds one of its tables."""
    module = getattr(circle, name)
    return getattr(module, name + "T", None) or getattr(module, name)


def record(table, /, **fields):
    made = schema(table)()
    for name, value in fields.items():
        (spelling,) = (known for known in vars(made) if known.lower() == name.replace("_", ""))
        setattr(made, spelling, value)
    return made


@dataclass(eq=False)
class T:
    """A tensor. With `data`, it is a constant."""

    dtype: str
    shape: tuple
    scale: object = None
    zero: object = 0
    data: object = None
    axis: int = 0
    fields: dict = field(default_factory=dict)

    def like(self, shape=None):
        return T(self.dtype, self.shape if shape is None else tuple(shape), self.scale, self.zero)

    def random(self, rng):
        if self.dtype == "bool":
            return np.asarray(rng.random(self.shape) < 0.5)
        if self.dtype.startswith("float"):
            return rng.normal(0, 2, self.shape).astype(self.dtype)
        limits = np.iinfo(self.dtype)
        low, high = (limits.min, limits.max) if limits.bits <= 16 else (-1000, 1000)
        return rng.integers(low, high, self.shape, endpoint=True).astype(self.dtype)


def const(values, dtype="int32", *quantization, **settings):
    data = np.asarray(values, dtype)
    return T(dtype, data.shape, *quantization, data=data, **settings)


def variable(tensor):
    tensor.fields["is_variable"] = True
    return tensor


@dataclass
class Op:
    name: str
    inputs: list
    outputs: list
    table: str = ""  # the options' table, without "Options"
    options: dict = field(default_factory=dict)


def op(name, inputs, outputs, table="", **options):
    for key, enum in [("padding", "Padding"), ("activation", "ActivationFunctionType")]:
        if key in options:
            value = getattr(schema(enum), options.pop(key))
            options["fused_activation_function" if key == "activation" else key] = value
    return Op(name, inputs, outputs if isinstance(outputs, list) else [outputs], table, options)


@dataclass
class Graph:
    ops: list
    inputs: list
    outputs: list


def graph(*ops):
    """What no operator makes is an input, and what the last one makes are the outputs."""
    made = [t for item in ops for t in item.outputs]
    used = dict.fromkeys(t for item in ops for t in item.inputs if t and t not in made)
    inputs = [t for t in used if t.data is None and not t.fields.get("is_variable")]
    return Graph(list(ops), inputs, ops[-1].outputs)


def _tensor(tensor, number, buffers):
    fields = {"name": f"t{number}", "type": getattr(schema("TensorType"), tensor.dtype.upper())}
    if tensor.data is not None:
        fields["buffer"] = len(buffers)
        buffers.append(record("Buffer", data=np.frombuffer(tensor.data.tobytes(), np.uint8)))
    if tensor.scale is not None:
        scales = np.atleast_1d(tensor.scale).astype(np.float32)
        fields["quantization"] = record(
            "QuantizationParameters",
            scale=scales,
            zero_point=np.broadcast_to(tensor.zero, scales.shape).astype(np.int64),
            quantized_dimension=tensor.axis,
        )
    return record("Tensor", shape=[int(n) for n in tensor.shape], **fields | tensor.fields)


def tables(*graphs):
    """The model as the schema's objects. Each graph that has outputs is also a signature."""
    model = record("Model", version=3, buffers=[record("Buffer")], operator_codes=[], subgraphs=[])
    model.signatureDefs = []
    for number, source in enumerate(graphs):
        listed = [t for item in source.ops for t in (*item.inputs, *item.outputs) if t]
        index = {t: n for n, t in enumerate(dict.fromkeys(source.inputs + listed + source.outputs))}
        operators = []
        for item in source.ops:
            code = getattr(schema("BuiltinOperator"), item.name)
            short = min(code, 127)
            operators.append(
                record(
                    "Operator",
                    opcode_index=len(model.operatorCodes),
                    inputs=[index.get(t, -1) for t in item.inputs],
                    outputs=[index[t] for t in item.outputs],
                )
            )
            model.operatorCodes.append(
                record("OperatorCode", builtin_code=code, deprecated_builtin_code=short)
            )
            if item.name == "BROADCAST_TO":
                model.operatorCodes[-1].version = 2  # LiteRT has no earlier one
            if item.table:
                table = item.table + "Options"
                operators[-1].builtinOptionsType = getattr(schema("BuiltinOptions"), table)
                operators[-1].builtinOptions = record(table, **item.options)
        ports = {side: [index[t] for t in getattr(source, side)] for side in ("inputs", "outputs")}
        tensors = [_tensor(t, n, model.buffers) for t, n in index.items()]
        model.subgraphs.append(record("SubGraph", tensors=tensors, operators=operators, **ports))
        named = {
            side: [
                record("TensorMap", name=f"{side[0]}{n}", tensor_index=i)
                for n, i in enumerate(indices)
            ]
            for side, indices in ports.items()
        }
        if source.outputs:
            model.signatureDefs.append(
                record(
                    "SignatureDef", signature_key=f"graph{number}", subgraph_index=number, **named
                )
            )
    return model


def packed(model, identifier=b"TFL3"):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), identifier)
    return bytes(builder.Output())


def content(*graphs):
    return packed(tables(*graphs))


def caller(interpreter):
    """A function from a list of inputs to the list of outputs."""
    interpreter.allocate_tensors()
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()

    def run(values):
        for details, value in zip(inputs, values, strict=True):
            interpreter.set_tensor(details["index"], value)
        interpreter.invoke()
        return [interpreter.get_tensor(details["index"]) for details in outputs]

    return run


def ours(model, **settings):
    return caller(lw.Interpreter(model_content=model, **settings))


def litert(model):
    """LiteRT's reference kernels."""
    module = pytest.importorskip("ai_edge_litert.interpreter")
    kernels = module.OpResolverType.BUILTIN_REF
    return caller(module.Interpreter(model_content=model, experimental_op_resolver_type=kernels))


def micro(model):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(model, arena_size=1 << 24)
    count = circle.Model.Model.GetRootAs(model).Subgraphs(0).OutputsLength()

    def run(values):
        for number, value in enumerate(values):
            interpreter.set_input(value, number)
        interpreter.invoke()
        return [interpreter.get_output(number).copy() for number in range(count)]

    return run


def assert_agree(got, expected, steps=0):
    """Floats agree to 1e-4, and integers to within `steps`."""
    for a, b in zip(got, expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if a.dtype.kind == "f":
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)
        else:
            np.testing.assert_allclose(a.astype(np.int64), b.astype(np.int64), rtol=0, atol=steps)


def compare(rng, *graphs, peer=micro, runs=3, steps=0, inputs=None):
    """Run the model on random inputs, or those that `inputs()` gives, here and in a peer."""
    graphs = [item if isinstance(item, Graph) else graph(item) for item in graphs]
    model = content(*graphs)
    theirs, mine = peer(model), ours(model)
    for _ in range(runs):
        values = inputs() if inputs else [tensor.random(rng) for tensor in graphs[0].inputs]
        assert_agree(mine(values), theirs(values), steps)
