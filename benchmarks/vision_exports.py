"""Exports architectures of torchvision and timm, with seeded weights. It does not import Lanewise.

python -m benchmarks.vision_exports [NAME...]   # needs torchvision, timm, onnx and onnxruntime
"""

import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from onnxruntime import quantization

from benchmarks.vision_zoo import ARCHITECTURES, exported_path, pictures

_CALIBRATION_PICTURES = 2


class _Part(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x: torch.Tensor) -> Any:
        return self.function(self.model, x)


def _scores_and_boxes(model: Any, x: torch.Tensor) -> Any:
    """A detector up to its choice of boxes, which on random weights would be a lottery."""
    return tuple(model.head(list(model.backbone(x).values())).values())


def _module(name: str) -> torch.nn.Module:
    if name.startswith("timm/"):
        return timm.create_model(name.removeprefix("timm/"), exportable=True)
    package = torchvision.models.get_model_builder(name).__module__
    if "segmentation" in package:
        model = torchvision.models.get_model(name, weights_backbone=None)
        return _Part(model, lambda segmenter, x: segmenter(x)["out"])
    if "detection" in package:
        return _Part(torchvision.models.get_model(name, weights_backbone=None), _scores_and_boxes)
    return torchvision.models.get_model(name)


@torch.no_grad()
def _calibrate(model: torch.nn.Module, batch: torch.Tensor) -> None:
    """Give activations the sizes that training would. Some layers start with weights of zero."""
    model.eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.normal_(*((0, 0.2) if name.endswith("bias") else (0.7, 0.1)))
        elif not parameter.any():
            parameter.normal_(0, 0.02)
    for layer in model.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.train().momentum = 1.0
    model(batch)
    for layer in model.eval().modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.running_var += 0.1 * layer.running_var.mean()  # so few pictures leave some near 0


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, batch: Any) -> None:
        self._feeds = ({"x": picture[None]} for picture in batch)

    def get_next(self) -> Any:
        return next(self._feeds, None)


def export(name: str) -> None:
    """A name that ends in -qdq is quantized as onnxruntime recommends for x86 with VNNI."""
    path, plain = exported_path(name), name.removesuffix("-qdq")
    batch = pictures(name, _CALIBRATION_PICTURES)
    torch.manual_seed(0)
    model = _module(plain)
    _calibrate(model, torch.from_numpy(batch))
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        made = Path(folder, "model.onnx")
        example = (torch.from_numpy(batch[:1]),)
        torch.onnx.export(model, example, made, input_names=["x"], opset_version=17, dynamo=False)
        if plain != name:
            quantization.quant_pre_process(made, made, skip_symbolic_shape=True)
            unsigned = quantization.QuantType.QUInt8
            how = {"per_channel": True, "activation_type": unsigned}
            quantization.quantize_static(made, made, _Reader(batch), **how)
        made.replace(path)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for wanted in sys.argv[1:] or ARCHITECTURES:
        if not exported_path(wanted).exists():
            export(wanted)
            print(wanted, flush=True)
