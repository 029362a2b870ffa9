"""Real models after onnxruntime's own optimisers and quantizers have rewritten them."""

import numpy as np
import onnx
import pytest
from support.helpers import peer

import lanewise as lw
from benchmarks import zoo

pytestmark = pytest.mark.slow


def fused(source, path):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    runtime.InferenceSession(source, options)


def transformer(source, path):
    optimizer = pytest.importorskip("onnxruntime.transformers.optimizer")
    optimizer.optimize_model(str(source), opt_level=0).save_model_to_file(str(path))


def quantized_transformer(source, path):
    transformer(source, path)
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization = pytest.importorskip("onnxruntime.quantization")
    quantization.quantize_dynamic(path, path, ["Attention", "MatMul"], extra_options=options)


def four_bits(source, path):
    module = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    quantizer = module.MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


@pytest.mark.parametrize(
    ("name", "rewrite", "operator", "error"),
    [
        ("minilm", transformer, "Attention", 1e-4),
        ("minilm", four_bits, "MatMulNBits", 1e-4),
        ("ocr-direction", fused, "FusedConv", 1e-4),
        # Dynamic quantization amplifies a difference in the last bit.
        ("minilm", quantized_transformer, "QAttention", 0.15),
        ("minilm-int8", fused, "DynamicQuantizeMatMul", 0.15),
    ],
)
def test_rewritten_models(name, rewrite, operator, error, tmp_path):
    try:
        source, feeds = zoo.MODELS[name].path, zoo.MODELS[name].feeds()
    except zoo.UnavailableError as reason:
        pytest.skip(f"{name} {reason}")
    rewrite(source, path := tmp_path / "model.onnx")
    assert operator in {node.op_type for node in onnx.load(path).graph.node}
    (got,), (expected,) = (
        run(None, feeds) for run in (lw.InferenceSession(path).run, peer(path).run)
    )
    assert np.linalg.norm(got - expected) <= error * np.linalg.norm(expected)
