"""A language model's step, exported: packed products, and attention on a growing cache."""

import numpy as np
import pytest
from export.test_export_targets import run
from support.helpers import model, peer
from support.single_node import codes, normal

pytestmark = pytest.mark.slow

STEP = """g (float[1, 2, 64] x, float[1, 1, 270, 16] pk, float[1, 1, 270, 16] pv) => (y, z, k, v) {
    qkv = com.microsoft.MatMulNBits<K = 64, N = 96, block_size = 32>(x, b, s)
    mixed, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 1>(
        qkv, "", "", pk, pv, last, total)
    y = com.microsoft.MatMulBnb4<K = 64, N = 96, block_size = 32, quant_type = 1>(mixed, flat, s)
    z = com.microsoft.MatMulNBits<K = 64, N = 96, block_size = 32, accuracy_level = 4>(x, b, s) }"""


@pytest.mark.parametrize("target", ["aarch64-dotprod", "cortex-m4", "wasm32"])
def test_a_decoders_step(target, tmp_path, rng):
    b, scales = codes(rng, np.uint8, 96, 2, 16), np.float32(rng.uniform(0.02, 0.04, 192))
    source = model(STEP, b=b, flat=b.ravel(), s=scales, last=np.int32([271]), total=np.int32(272))
    x = np.float32(rng.integers(-127, 128, (1, 2, 64)))
    x[..., ::32] = 127  # so that quantizing it loses nothing
    feeds = {"x": x / 128, "pk": normal(rng, 1, 1, 270, 16), "pv": normal(rng, 1, 1, 270, 16)}
    _, (call,) = run(source, target, [list(feeds.values())], tmp_path)
    for got, wanted in zip(call.outputs, peer(source).run(None, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
