"""What a file leaves to its runtime to know about each operator."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from lanewise.errors import InvalidModelError, quote
from lanewise.formats.tflite.file import FileOperator, FileTensor, Subgraph
from lanewise.model.tensor_spec import TensorSpec


def _names(text: str) -> list[str]:
    return text.split()


def custom(name: str) -> str:
    return f'CUSTOM "{name}"'


_DETECTION = custom("TFLite_Detection_PostProcess")
_LSTM_STATE, _RNN_STATE = (18, 19), (4,)
# The inputs that these operators update in place. Their nodes give the new values as outputs.
UPDATED = {
    **dict.fromkeys(("SVDF", "RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"), _RNN_STATE),
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), _LSTM_STATE),
    "BASIC_LSTM": (1, 4),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (35, 36, 37, 38),
    "BIDIRECTIONAL_SEQUENCE_RNN": (4, 8),
}
_LAYERS = _names("FULLY_CONNECTED CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV BATCH_MATMUL")
_HYBRID = {*_LAYERS, "EMBEDDING_LOOKUP", *UPDATED}
_MOVES = {
    *_names("""RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SHAPE RANK BROADCAST_TO FILL TILE PACK UNPACK
    CONCATENATION SPLIT SPLIT_V SLICE STRIDED_SLICE REVERSE_V2 PAD PADV2 GATHER GATHER_ND SELECT
    SELECT_V2 IF WHILE READ_VARIABLE ASSIGN_VARIABLE STABLEHLO_COMPOSITE""")
}
# The operators that take tensors which are not plain numbers.
_TAKERS = {
    "the type STRING": {
        *_MOVES,
        *_names("EQUAL NOT_EQUAL HASHTABLE_IMPORT HASHTABLE_FIND"),
    },
    "the type COMPLEX64": {
        *_MOVES,
        *_names("RFFT2D REAL IMAG COMPLEX_ABS CAST ADD SUB MUL ZEROS_LIKE"),
    },
    "BlockwiseQuantization": {*_LAYERS, "EMBEDDING_LOOKUP", "DEQUANTIZE"},
}
# The types of outputs that LiteRT does not take from the file: a name, or that of an input.
_TYPES: dict[str, Sequence[str | int]] = {
    **dict.fromkeys(
        _names("""ADD ADD_N BITWISE_XOR CEIL DENSIFY DIV DYNAMIC_UPDATE_SLICE EXP EXPAND_DIMS FLOOR
        FLOOR_DIV FLOOR_MOD GATHER GATHER_ND MATRIX_DIAG MATRIX_SET_DIAG MAXIMUM MINIMUM NEG POW
        PRELU RANGE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RIGHT_SHIFT ROUND SQUARED_DIFFERENCE SUB
        TOPK_V2 ZEROS_LIKE"""),
        (0,),
    ),
    **dict.fromkeys(_names("FILL SCATTER_ND SELECT SELECT_V2"), (1,)),
    **dict.fromkeys(_names("ONE_HOT SPARSE_TO_DENSE"), (2,)),
    **dict.fromkeys(
        _names("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL LOGICAL_AND LOGICAL_OR"),
        ("bool",),
    ),
    **dict.fromkeys(_names("RANK BUCKETIZE"), ("int32",)),
    "WHERE": ("int64",),
    "RFFT2D": ("complex64",),
    "NON_MAX_SUPPRESSION_V4": ("int32", "int32"),
    "NON_MAX_SUPPRESSION_V5": ("int32", "float32", "int32"),
}
_TYPE_OPTIONS = {"output_type": 0, "out_type": 0, "idx_out_type": 1}  # and the output of each


def completed(graph: Subgraph) -> Subgraph:
    """With the types and shapes that a file may leave at their defaults, and plain options."""
    tensors, operators = list(graph.tensors), []

    def change(index: int, **fields: Any) -> None:
        spec = tensors[index].spec._replace(**fields)
        signature = fields.get("shape", tensors[index].signature)
        if tensors[index].value is None and index not in graph.inputs:
            tensors[index] = replace(tensors[index], spec=spec, signature=signature)

    for operator in graph.operators:
        name, options, inputs = operator.name, dict(operator.options), operator.inputs
        for index, kind in zip(operator.outputs, _TYPES.get(name, ()), strict=False):
            if isinstance(kind, int) and kind < len(inputs) and inputs[kind] >= 0:
                kind = tensors[inputs[kind]].spec.dtype
            if isinstance(kind, str) and tensors[index].spec.dtype == "float32":
                change(index, dtype=kind)
        for option, place in _TYPE_OPTIONS.items():
            if (stated := options.pop(option, "")) in ("INT32", "INT64"):
                for index in operator.outputs[place : place + 1]:
                    change(index, dtype=stated.lower())
        if name == _DETECTION:
            factors = (options.get(key) for key in ("max_detections", "max_classes_per_detection"))
            count = math.prod(max(n, 0) if isinstance(n, int) else 0 for n in factors)
            shapes = (1, count, 4), (1, count), (1, count), (1,)
            for index, shape in zip(operator.outputs, shapes, strict=False):
                change(index, dtype="float32", shape=shape, scales=())
        if name == "LSTM" and options.get("kernel_type") in ("FULL", "BASIC"):
            name = "LSTM" if options.pop("kernel_type") == "FULL" else "BASIC_LSTM"
        if options.get("weights_format") == "DEFAULT":
            del options["weights_format"]
        operators.append(replace(operator, name=name, options=options))
    return replace(graph, tensors=tensors, operators=operators)


def lacks(operator: FileOperator, tensors: Sequence[FileTensor]) -> Iterator[str]:
    """What Lanewise would need for this use of an operator, apart from the operator itself."""
    yield from operator.lacks
    for option in ("weights_format", "kernel_type"):
        if option in operator.options:
            yield f"{option} {operator.options[option]}"
    activation = operator.options.get("activation", "NONE")
    if activation not in ("NONE", "RELU", "RELU6", "RELU_N1_TO_1", "TANH"):
        yield f"the activation {activation}"
    for tensor in (tensors[i] for i in (*operator.inputs, *operator.outputs) if i >= 0):
        yield from tensor.lacks
        kind = "BlockwiseQuantization" if tensor.spec.blocks else ""
        kind = kind or f"the type {tensor.spec.dtype.upper()}"
        if kind in _TAKERS and operator.name not in _TAKERS[kind]:
            yield kind


def unmarked_variables(graph: Subgraph) -> set[int]:
    """The state of a basic LSTM is older than the mark `is_variable`."""
    cells = (o.inputs for o in graph.operators if o.name == "BASIC_LSTM" and len(o.inputs) == 5)
    state = {inputs[position] for inputs in cells for position in UPDATED["BASIC_LSTM"]}
    made = {index for operator in graph.operators for index in operator.outputs}
    return {index for index in state - made if graph.tensors[index].value is None}


def has_signed_weights(name: str, gives: Sequence[TensorSpec], spec: TensorSpec) -> bool:
    """Early TensorFlow stored the int8 weights of layers with float results as UINT8."""
    return name in _HYBRID and spec.dtype == "uint8" and [g.dtype for g in gives[:1]] == ["float32"]


def hidden_state(name: str, options: dict[str, Any], x: TensorSpec) -> list[TensorSpec]:
    """What TFLite Micro's signal operators keep between runs, in no tensor of the file."""

    def number(key: str, least: int = 0) -> int:
        value = options.get(key)
        if not isinstance(value, int) or value < least:
            raise InvalidModelError(f"{name}: {key} must be {least} or more, not {quote(value)}")
        return value

    def samples(*shape: int) -> TensorSpec:
        return TensorSpec(x.dtype, shape)

    count = TensorSpec("int32")
    if name == custom("SignalFilterBankSpectralSubtraction"):
        return [samples(*x.shape)]
    if name == custom("SignalDelay"):
        return [samples(*x.shape[:-1], number("delay_length"))]
    if name == custom("SignalOverlapAdd"):
        return [samples(*x.shape[:-2], *x.shape[-1:])]
    if name == custom("SignalFramer"):
        size, step = number("frame_size", 1), number("frame_step", 1)
        kept = max(size - step, 0) if options.get("prefill") else (size - 1) // step * step
        return [samples(*x.shape[:-1], kept), count]
    if name == custom("SignalStacker"):
        frames = number("stacker_left_context") + number("stacker_right_context")
        return [samples(frames, *x.shape), count, TensorSpec("bool")]
    return []


def stale_shape(graph: Subgraph) -> str | None:
    """A notice, if an integer model stores 1 for a changing length that is not 1.

    LiteRT and Lanewise work shapes out. TFLite Micro believes the file, and computes too little.
    """
    for operator in graph.operators:
        ends = [graph.tensors[i] for i in (*operator.inputs[:1], *operator.outputs[:1]) if i >= 0]
        grows = operator.name in ("SPACE_TO_BATCH_ND", "RESHAPE", "TILE", "PAD", "PADV2")
        joins = operator.name in ("CONCATENATION", "PACK") and min(operator.inputs, default=-1) >= 0
        if not (len(ends) == 2 and (grows or joins) and ends[1].spec.is_quantized):
            continue
        parts = [graph.tensors[index] for index in operator.inputs] if joins else ends[:1]
        held = math.prod(ends[1].spec.shape)
        if -1 in ends[1].signature and held < sum(math.prod(part.spec.shape) for part in parts):
            return (
                f"TFLite Micro gives other numbers than Lanewise and LiteRT for this model: it "
                f"keeps the stored shape {list(ends[1].spec.shape)} of {quote(ends[1].name)}, "
                f"which is too small for the result of {operator.name}. To get the same numbers "
                f"on a device, convert the model with a fixed batch size"
            )
    return None
