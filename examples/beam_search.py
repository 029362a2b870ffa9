"""Continues a text by beam search, on DistilGPT2 with a key-value cache.

pip install huggingface_hub onnxscript tokenizers torch transformers
python -m examples.beam_search "The best way to learn a language is"

Run it from the repository's root. The first run exports the model from PyTorch.
"""

import sys

import numpy as np
from tokenizers import Tokenizer

import lanewise as lw
from benchmarks import zoo


def beam_search(session, prompt: list[int], steps: int, width: int = 4) -> list[int]:
    """The likeliest continuation found. Each step feeds one token, and the cache so far."""
    cache = {
        port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
        for port in session.get_inputs()[1:]
    }
    texts = new_tokens = np.array([prompt], np.int64)
    scores = np.zeros(1, np.float32)
    for _ in range(steps):
        logits, *present = session.run(None, {"input_ids": new_tokens, **cache})
        # A small model soon repeats itself, so no token may come twice.
        np.put_along_axis(logits, texts, -np.inf, axis=1)
        log_probabilities, candidates = lw.log_softmax_top_k(logits, width)
        scores, best = lw.top_k((scores[:, None] + log_probabilities).ravel(), width)
        parents, new_tokens = best // width, candidates.ravel()[best, None]
        texts = np.hstack([texts[parents], new_tokens])
        cache = {name: tensor[parents] for name, tensor in zip(cache, present, strict=True)}
    return texts[0].tolist()


def main(prompt: str) -> None:
    tokenizer = Tokenizer.from_file(str(zoo.hub_file(zoo.GPT2, "tokenizer.json")))
    session = lw.InferenceSession(zoo.exported("distilgpt2"))
    print(tokenizer.decode(beam_search(session, tokenizer.encode(prompt).ids, steps=24)))


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or "The best way to learn a language is")
