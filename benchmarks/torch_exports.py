"""Exports the zoo's PyTorch models with today's exporter: recent opsets, and external data."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch.export import Dim


class _Function(torch.nn.Module):
    """`function(model, *tensors)` as a module, so that inputs and outputs are plain tensors."""

    def __init__(self, model: torch.nn.Module, function: Any) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, tensors: list[torch.Tensor]) -> Any:
        return self.function(self.model, *tensors)


def _export(
    module: _Function,
    inputs: dict[str, tuple[torch.Tensor, dict[int, Any]]],
    outputs: list[str],
    path: Path,
) -> None:
    """Each input is an example, and its dynamic axes."""
    examples, axes = map(list, zip(*inputs.values(), strict=True))
    torch.onnx.export(
        module.eval(),
        (examples,),
        path,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=(axes,),
        external_data=True,
        verbose=False,
    )


def _classifier(repository: str, path: Path) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained(repository)
    inputs = {"pixel_values": (torch.zeros(2, 3, 224, 224), {0: Dim("batch")})}
    _export(_Function(model, lambda m, pixels: m(pixels).logits), inputs, ["logits"], path)


def resnet50(path: Path) -> None:
    _classifier("microsoft/resnet-50", path)


def vit(path: Path) -> None:
    _classifier("google/vit-base-patch16-224", path)


def _whisper(size: str = "tiny") -> Any:
    return transformers.WhisperForConditionalGeneration.from_pretrained(f"openai/whisper-{size}")


def whisper_base_encoder(path: Path) -> None:
    whisper_encoder(path, "base")


def whisper_encoder(path: Path, size: str = "tiny") -> None:
    module = _Function(_whisper(size).model.encoder, lambda m, mel: m(mel).last_hidden_state)
    inputs = {"input_features": (torch.zeros(2, 80, 3000), {0: Dim("batch")})}
    _export(module, inputs, ["last_hidden_state"], path)


def whisper_decoder(path: Path) -> None:
    def decode(model: Any, ids: torch.Tensor, audio: torch.Tensor) -> Any:
        hidden = model.model.decoder(ids, encoder_hidden_states=audio, use_cache=False)
        return model.proj_out(hidden.last_hidden_state)

    batch = Dim("batch")
    inputs = {
        "input_ids": (torch.ones(2, 5, dtype=torch.int64), {0: batch, 1: Dim("length", max=448)}),
        "encoder_hidden_states": (torch.zeros(2, 1500, 384), {0: batch}),
    }
    _export(_Function(_whisper(), decode), inputs, ["logits"], path)


def distilgpt2(path: Path) -> None:
    """Gives the next token's logits. The cache, empty at first, is fed back at each step."""

    def decode(model: Any, ids: torch.Tensor, *past: torch.Tensor) -> Any:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        mask = torch.ones(ids.shape[0], past[0].shape[2] + ids.shape[1], dtype=torch.int64)
        output = model(ids, past_key_values=cache, attention_mask=mask, logits_to_keep=1)
        present = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        return output.logits[:, -1], *present

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    names = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    batch, past = Dim("batch"), Dim("past", max=512)
    ids = torch.ones(2, 3, dtype=torch.int64), {0: batch, 1: Dim("length", max=512)}
    cache = {f"past.{name}": (torch.zeros(2, 12, 5, 64), {0: batch, 2: past}) for name in names}
    outputs = ["logits", *(f"present.{name}" for name in names)]
    _export(_Function(model, decode), {"input_ids": ids, **cache}, outputs, path)


def _text_encoder(model: torch.nn.Module, path: Path) -> None:
    ids, axes = torch.ones(2, 5, dtype=torch.int64), {0: Dim("batch"), 1: Dim("length", max=512)}
    module = _Function(model, lambda m, ids, mask: m(ids, attention_mask=mask).last_hidden_state)
    inputs = {"input_ids": (ids, axes), "attention_mask": (ids.clone(), axes)}
    _export(module, inputs, ["last_hidden_state"], path)


def distilbert(path: Path) -> None:
    repository = "distilbert/distilbert-base-uncased"
    _text_encoder(transformers.AutoModel.from_pretrained(repository), path)


def mpnet(path: Path) -> None:
    repository = "sentence-transformers/all-mpnet-base-v2"
    _text_encoder(transformers.AutoModel.from_pretrained(repository), path)


def _reranker() -> tuple[_Function, dict[str, tuple[torch.Tensor, dict[int, Any]]]]:
    def score(model: Any, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> Any:
        return model(ids, attention_mask=mask, token_type_ids=types).logits

    load = transformers.AutoModelForSequenceClassification.from_pretrained
    ids, axes = torch.ones(2, 5, dtype=torch.int64), {0: Dim("batch"), 1: Dim("length", max=512)}
    names = "input_ids", "attention_mask", "token_type_ids"
    module = _Function(load("cross-encoder/ms-marco-MiniLM-L6-v2"), score)
    return module, {name: (ids.clone(), axes) for name in names}


def reranker(path: Path) -> None:
    _export(*_reranker(), ["logits"], path)


def reranker_torchscript(path: Path) -> None:
    """The same model through the older exporter, which made most of the files in use."""
    module, inputs = _reranker()
    torch.onnx.export(
        module.eval(),
        ([example for example, _ in inputs.values()],),
        path,
        input_names=list(inputs),
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: "length"} for name in inputs},
        opset_version=14,
        dynamo=False,
    )


def t5_encoder(path: Path) -> None:
    load = transformers.T5EncoderModel.from_pretrained
    _text_encoder(load("google-t5/t5-small", attn_implementation="eager"), path)


def dinov2(path: Path) -> None:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    inputs = {"pixel_values": (torch.zeros(2, 3, 224, 224), {0: Dim("batch")})}
    _export(_Function(model, lambda m, pixels: m(pixels).pooler_output), inputs, ["features"], path)


def wav2vec2(path: Path) -> None:
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    inputs = {"input_values": (torch.zeros(1, 16000), {1: Dim.DYNAMIC})}
    _export(_Function(model, lambda m, audio: m(audio).logits), inputs, ["logits"], path)
