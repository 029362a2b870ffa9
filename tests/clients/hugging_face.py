"""Runs optimum and sentence-transformers on tiny random models, and saves their answers.

`hugging_face.py FOLDER onnxruntime` makes and exports the models. `hugging_face.py FOLDER lanewise`
then runs the same code on the same files, after `dropin.install()`.
"""

import string
import sys
from pathlib import Path

FOLDER, RUNTIME = Path(sys.argv[1]), sys.argv[2]
if RUNTIME == "lanewise":
    import lanewise

    lanewise.dropin.install()

import numpy as np  # noqa: E402
import optimum.onnxruntime as optimum  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from sentence_transformers import CrossEncoder, SentenceTransformer  # noqa: E402

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
TEXTS = ["a b c d e", "z y", "q r s t u v w x"]
SIZES = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
# Weights this large make every answer depend clearly on the input.
LAYERS = {"hidden_size": 16, "intermediate_size": 32, "initializer_range": 0.3}
LAYERS |= {"num_hidden_layers": 1, "num_attention_heads": 2}
HALVES = {"d_model": 16, "init_std": 0.3, "decoder_start_token_id": 2} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
SPEECH = {"num_mel_bins": 8, "begin_suppress_tokens": None}
MODELS = {
    "classification": (
        optimum.ORTModelForSequenceClassification,
        transformers.BertConfig(num_labels=1, **SIZES, **LAYERS),
    ),
    "embedding": (optimum.ORTModelForFeatureExtraction, transformers.BertConfig(**SIZES, **LAYERS)),
    "causal": (
        optimum.ORTModelForCausalLM,
        transformers.LlamaConfig(num_key_value_heads=1, **SIZES, **LAYERS),
    ),
    "translation": (
        optimum.ORTModelForSeq2SeqLM,
        transformers.BartConfig(forced_eos_token_id=None, **SIZES, **HALVES),
    ),
    "speech": (
        optimum.ORTModelForSpeechSeq2Seq,
        transformers.WhisperConfig(**SPEECH, **SIZES, **HALVES),
    ),
}


def export(name, tokenizer):
    kind, configuration = MODELS[name]
    source = FOLDER / "torch" / name
    kind.auto_model_class.from_config(configuration).save_pretrained(source)
    # Whisper gets one decoder, whose If tells the first step from the others. BART gets two.
    merged = {"use_merged": True} if name == "speech" else {}
    kind.from_pretrained(source, export=True, **merged).save_pretrained(FOLDER / name)
    tokenizer.save_pretrained(FOLDER / name)


def answer(name, model, tokens):
    if name == "classification":
        return model(**tokens).logits
    inputs = {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask}
    if name == "speech":
        inputs = {"input_features": torch.arange(48000.0).sin().reshape(2, 8, 3000)}
    steps = {"min_new_tokens": 5, "max_new_tokens": 5, "num_beams": 1 + (name == "translation")}
    result = model.generate(**inputs, **steps, output_logits=True, return_dict_in_generate=True)
    return torch.cat([result.sequences.ravel(), torch.stack(result.logits).ravel()])


def main():
    torch.manual_seed(0)
    (FOLDER / "vocab.txt").write_text("\n".join(WORDS))
    tokenizer = transformers.BertTokenizerFast(str(FOLDER / "vocab.txt"))
    tokens = tokenizer(TEXTS, padding=True, return_tensors="pt")
    answers = {}
    for name, (kind, _) in MODELS.items():
        if RUNTIME == "onnxruntime":
            export(name, tokenizer)
        for bound in (False, True) if name != "embedding" else ():
            model = kind.from_pretrained(FOLDER / name, use_io_binding=bound)
            assert model.use_io_binding is bound
            parts = getattr(model, "parts", [model])
            assert all(type(part.session).__module__.startswith(RUNTIME) for part in parts)
            answers[name + " bound" * bound] = answer(name, model, tokens)
            answers[f"{name} shapes"] = sorted(str(part.output_shapes) for part in parts)
    embedder = SentenceTransformer(str(FOLDER / "embedding"), backend="onnx")
    reranker = CrossEncoder(str(FOLDER / "classification"), backend="onnx")
    for client in embedder, reranker:
        assert type(client[0].auto_model.session).__module__.startswith(RUNTIME)
    answers["embedding"] = embedder.encode(TEXTS, batch_size=2)
    answers["reranking"] = reranker.predict([(TEXTS[0], text) for text in TEXTS])
    np.savez(FOLDER / RUNTIME, **answers)


main()
