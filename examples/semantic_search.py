"""Finds the sentences that are closest in meaning to a question, with MiniLM.

pip install huggingface_hub tokenizers
python examples/semantic_search.py "What should I cook tonight?"
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import lanewise as lw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Fry the onions until golden, then add the rice and the stock.",
    "The train to the coast leaves from platform four every hour.",
    "Interest rates rose again, and mortgages became more expensive.",
    "A telescope in the desert has photographed a distant galaxy.",
    "Our puppy chews every shoe that is left in the hall.",
    "The goalkeeper saved two penalties in the final.",
]


class Embedder:
    def __init__(self, threads: int = 0) -> None:
        self.tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        self.tokenizer.enable_padding()
        options = lw.SessionOptions(intra_op_num_threads=threads)
        self.session = lw.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"), options)

    def embed(self, sentences: list[str]) -> np.ndarray:
        """A unit vector for each sentence: the mean of its tokens' vectors."""
        encodings = self.tokenizer.encode_batch(sentences)
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (tokens,) = self.session.run(None, feeds)
        total = tokens.sum(axis=1, where=mask[..., None] == 1)
        return total / np.linalg.norm(total, axis=1, keepdims=True)


def main(question: str) -> None:
    embedder = Embedder()
    similarities = embedder.embed(SENTENCES) @ embedder.embed([question])[0]
    for similarity, index in zip(*lw.top_k(similarities, 3), strict=True):
        print(f"{similarity:5.2f}  {SENTENCES[index]}")


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or "What should I cook tonight?")
