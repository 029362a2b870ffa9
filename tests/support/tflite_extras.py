"""Parts of the TFLite schema that plain operators and tensors do not need."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

from support.tflite_helpers import Graph, Op, T, caller, graph, packed, record, schema, tables


def custom(name, inputs, outputs, raw=None, **options):
    outputs = outputs if isinstance(outputs, list) else [outputs]
    data = bytes(flexbuffers.Dumps(options)) if raw is None else raw
    return Op("CUSTOM", inputs, outputs, "", {"name": name, "data": data})


def with_customs(*items):
    """The tables of some graphs, or of one operator each, with custom operators filled in."""
    graphs = [item if isinstance(item, Graph) else graph(item) for item in items]
    model = tables(*graphs)
    for source, made in zip(graphs, model.subgraphs, strict=True):
        for item, operator in zip(source.ops, made.operators, strict=True):
            if item.name == "CUSTOM":
                model.operatorCodes[operator.opcodeIndex].customCode = item.options["name"]
                operator.customOptions = np.frombuffer(item.options["data"], np.uint8)
    return model


def file_of(*items):
    return packed(with_customs(*items))


def encoded(dtype, shape, data, *quantization, **fields):
    """A constant whose buffer holds these bytes, whatever its shape."""
    return T(dtype, shape, *quantization, data=np.frombuffer(bytes(data), np.uint8), fields=fields)


def nibbles(values, bits=4):
    """Several to a byte, the first in the lowest bits."""
    flat = [int(value) % (1 << bits) for value in np.ravel(values)]
    number = sum(value << bits * position for position, value in enumerate(flat))
    return number.to_bytes(-(-len(flat) * bits // 8), "little")


def texts(*words):
    ends = np.cumsum([4 * len(words) + 8, *map(len, words)])
    return encoded(
        "string", (len(words),), np.int32([len(words), *ends]).tobytes() + b"".join(words)
    )


def sparse(array, order, block_axes, block, compressed):
    """`array` with the listed levels of its traversal compressed."""
    sizes, blocks = list(array.shape), array
    for axis, size in zip(block_axes, block, strict=True):
        sizes[axis] //= size
        split = blocks.reshape(*blocks.shape[:axis], sizes[axis], size, *blocks.shape[axis + 1 :])
        blocks = np.moveaxis(split, axis + 1, -1)
    parts, levels = [blocks.transpose(order)], []
    for level in range(len(order)):
        length = blocks.shape[order[level]]
        kept = [[i for i in range(length) if level not in compressed or p[i].any()] for p in parts]
        parts = [part[i] for part, indices in zip(parts, kept, strict=True) for i in indices]
        fields = {"dense_size": length}
        if level in compressed:
            fields = {"format": 1, "array_segments_type": 1, "array_indices_type": 3}
            starts = np.cumsum([0, *map(len, kept)]).tolist()
            fields["array_segments"] = record("Int32Vector", values=starts)
            fields["array_indices"] = record("Uint8Vector", values=[i for k in kept for i in k])
        levels.append(record("DimensionMetadata", **fields))
    layout = record(
        "SparsityParameters", traversal_order=order, block_map=block_axes, dim_metadata=levels
    )
    return encoded(array.dtype.name, array.shape, np.array(parts).tobytes(), sparsity=layout)


def composite(model, operator, subgraph):
    operator.builtinOptions2Type = schema("BuiltinOptions2").StableHLOCompositeOptions
    operator.builtinOptions2 = record(
        "StableHLOCompositeOptions", name="mine", decomposition_subgraph_index=subgraph
    )
    return packed(model)


def litert_default(model):
    """LiteRT as users get it. Some operators exist only there."""
    module = pytest.importorskip("ai_edge_litert.interpreter")
    return caller(module.Interpreter(model_content=model))
