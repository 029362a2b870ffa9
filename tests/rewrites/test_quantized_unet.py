"""A U-Net from onnxruntime's quantizer keeps one byte for each value between its layers."""

import numpy as np
import pytest
from support.helpers import model, peer
from support.plans import assert_plans_agree, symbolic, unoptimised

import lanewise as lw
from lanewise.export import export_model, targets
from lanewise.export.planning import plan
from lanewise.formats import files

UPSAMPLING = {
    "transposed": "ConvTranspose<strides=[2,2]>({x}, {w})",
    "nearest": 'Resize({x}, "", twice)',
    "bilinear": 'Resize<mode="linear">({x}, "", twice)',
}


def unet(upsampling, pooling, size, rng, depth=2):
    """An odd size is made up by padding before the skip."""
    lines, constants = [], {"twice": np.float32([1, 1, 2, 2])}

    def add(text):
        lines.append(f"t{len(lines)} = {text}")
        return f"t{len(lines) - 1}"

    def weights(*shape):
        spread = (2 / np.prod(shape[1:])) ** 0.5
        constants[name := f"c{len(constants)}"] = rng.normal(0, spread, shape).astype(np.float32)
        return name

    def conv(x, before, after):
        return add(f"Conv<pads=[1,1,1,1]>({x}, {weights(after, before, 3, 3)}, {weights(after)})")

    def level(x, before, width, size, depth):
        x = add(f"Relu({conv(x, before, width)})")
        skip = add(f"Relu({add(f'Add({conv(x, width, width)}, {x})')})")
        if not depth:
            return skip
        pooled = add(f"{pooling}<kernel_shape=[2,2], strides=[2,2]>({skip})")
        below = level(pooled, width, 2 * width, size // 2, depth - 1)
        up = add(UPSAMPLING[upsampling].format(x=below, w=weights(2 * width, 2 * width, 2, 2)))
        if size % 2:
            constants["border"] = np.array([0, 0, 0, 0, 0, 0, 1, 1])
            up = add(f"Pad({up}, border)")
        joined = add(f"Concat<axis=1>({skip}, {up})")
        return add(f"LeakyRelu({conv(joined, 3 * width, width)})")

    last = level("x", 3, 16, size, depth)
    body = f"{' '.join(lines)} s = Conv({last}, {weights(2, 16, 1, 1)}) y = Sigmoid(s)"
    text = f"g (float[1, 3, {size}, {size}] x) => (float[1, 2, {size}, {size}] y) {{ {body} }}"
    return model(text, 17, **constants)


def quantized(source, target, feeds, codes, per_channel):
    quantization = pytest.importorskip("onnxruntime.quantization")

    class Reader(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    kind = quantization.QuantType[codes]
    quantization.quantize_static(
        source, target, Reader(), activation_type=kind, per_channel=per_channel
    )
    return target


def test_planned_arena_is_a_third_of_the_float_one(rng, tmp_path):
    feeds = {"x": rng.standard_normal((1, 3, 31, 31), np.float32)}
    (wide := tmp_path / "wide.onnx").write_bytes(unet("bilinear", "AveragePool", 31, rng, depth=1))
    narrow = quantized(wide, tmp_path / "narrow.onnx", feeds, "QUInt8", per_channel=True)
    target = targets.find("cortex-m4", None)[0].target
    programs = (plan(files.load(path), target, {}).versions[0].program for path in (wide, narrow))
    before, after = (program.slots[program.arena_bytes] for program in programs)
    assert 3 * after <= before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("upsampling", "pooling", "size", "codes", "per_channel"),
    [
        ("bilinear", "AveragePool", 47, "QUInt8", True),
        ("bilinear", "MaxPool", 48, "QInt8", False),
        ("nearest", "MaxPool", 47, "QUInt8", False),
        ("nearest", "AveragePool", 48, "QInt8", True),
        ("transposed", "MaxPool", 48, "QUInt8", True),
        ("transposed", "AveragePool", 47, "QInt8", False),
    ],
)
def test_exported_arena_is_a_third_of_the_float_one(
    upsampling, pooling, size, codes, per_channel, rng, tmp_path
):
    feeds = {"x": rng.standard_normal((1, 3, size, size), np.float32)}
    (wide := tmp_path / "wide.onnx").write_bytes(unet(upsampling, pooling, size, rng))
    narrow = quantized(wide, tmp_path / "narrow.onnx", feeds, codes, per_channel)
    before, after = (
        export_model(path, tmp_path, target="cortex-m4").arena_bytes for path in (wide, narrow)
    )
    assert 3 * after <= before
    (exact,), (expected,) = (
        peer(path.read_bytes(), optimise=False).run(None, feeds) for path in (wide, narrow)
    )
    (y,) = lw.InferenceSession(narrow).run(None, feeds)
    # A mean of codes is often a tie, which later layers amplify. So both are judged by the floats.
    assert np.linalg.norm(y - exact) < 1.1 * np.linalg.norm(expected - exact)


@pytest.mark.parametrize(
    "layer",
    [
        "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,1]>(r)",
        'Resize<mode="linear">(r, "", scales)',
        'Resize<mode="linear", coordinate_transformation_mode="align_corners">(r, "", scales)',
        'Resize<mode="cubic">(r, "", scales)',
    ],
)
def test_layers_read_codes_with_a_scale_for_each_channel(layer, rng):
    text = f"""g (uint8[N, H, W, 19] x) => (float[] y) {{ t = Transpose<perm=[0,3,1,2]>(x)
        r = DequantizeLinear(t, steps, bases) y = {layer} }}"""
    steps, bases = rng.uniform(0.01, 0.02, 19).astype("f"), rng.integers(0, 256, 19, np.uint8)
    content = model(text, 19, steps=steps, bases=bases, scales=np.float32([1, 1, 2.5, 0.75]))
    feeds = {"x": rng.integers(0, 256, (2, 6, 8, 19), np.uint8)}
    (y,) = assert_plans_agree(content, feeds, ways=(symbolic, unoptimised))
    np.testing.assert_allclose(y, peer(content, optimise=False).run(None, feeds)[0], atol=2e-5)
