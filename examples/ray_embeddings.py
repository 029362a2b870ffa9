"""Embeds a Parquet data set of sentences on Ray Data, with one session in each worker.

pip install "ray[data]" huggingface_hub tokenizers
python -m examples.ray_embeddings sentences.parquet embedded/ --workers 2 --cpus 4

Run it from the repository's root. Ray uses the cluster that RAY_ADDRESS names, or starts one here.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import ray

from examples.semantic_search import Embedder


class EmbedBatch:
    """Ray makes one in each worker, so the model is loaded and compiled once there."""

    def __init__(self, column: str) -> None:
        # A worker sees all the cores of its machine, but Ray has given it only these.
        cpus = ray.get_runtime_context().get_assigned_resources()["CPU"]
        self.column, self.embedder = column, Embedder(threads=max(1, int(cpus)))

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        sentences = [sentence or "" for sentence in batch[self.column]]
        return {**batch, "embedding": self.embedder.embed(sentences)}


def embed(source: str, destination: str, column: str, workers: int, cpus: int) -> None:
    ray.data.read_parquet(source).map_batches(
        EmbedBatch,
        fn_constructor_args=(column,),
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=cpus,
        batch_size=64,
    ).write_parquet(destination)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Adds a column of MiniLM embeddings.")
    parser.add_argument("source", help="a Parquet file, or a folder of them")
    parser.add_argument("destination", help="a folder for the result")
    parser.add_argument("--column", default="text")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--cpus", type=int, default=1, help="for each worker")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    arguments = vars(parser.parse_args())
    ray.init(runtime_env={"py_modules": [str(Path(__file__).parent)]})
    embed(**arguments)
