"""Embeds a Parquet data set of sentences on Ray Data, with one session in each worker.

pip install "ray[data]" huggingface_hub tokenizers
python -m examples.ray_embeddings sentences.parquet embedded/ --workers 2 --cpus 4

Run it from the repository's root. Ray uses the cluster that RAY_ADDRESS names, or starts one here.
"""

import argparse
import contextlib
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

# A Ray that starts here stays on loopback. Ray reads this when it is imported.
STARTS_HERE = os.environ.get("RAY_ADDRESS", "") in ("", "local")
if STARTS_HERE:
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import numpy as np  # noqa: E402
import ray  # noqa: E402

from examples.semantic_search import Embedder  # noqa: E402

EXAMPLES = {"py_modules": [str(Path(__file__).parent)]}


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


@contextlib.contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """A Ray on this machine that reports no usage, and asks no cloud where it runs.

    Even with reporting off, Ray asks the providers' metadata addresses unless its home folder holds
    a cluster's configuration. So its own processes get a home with an empty one, and the workers
    get the real home back, for their caches and credentials.
    """
    variable = "USERPROFILE" if os.name == "nt" else "HOME"
    for_workers = EXAMPLES | {"env_vars": {variable: str(Path.home())}}
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or it is kept in one home
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        guard = {
            variable: home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        with mock.patch.dict(os.environ, guard):
            running = ray.init(
                "local",
                runtime_env=for_workers,
                include_dashboard=False,
                resources={"TPU": 0},  # Ray would ask the metadata address about one
                _node_ip_address="127.0.0.1",
                **options,
            )
        with running:
            yield


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Adds a column of MiniLM embeddings.")
    parser.add_argument("source", help="a Parquet file, or a folder of them")
    parser.add_argument("destination", help="a folder for the result")
    parser.add_argument("--column", default="text")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--cpus", type=int, default=1, help="for each worker")
    arguments = vars(parser.parse_args())
    with local_ray() if STARTS_HERE else ray.init(runtime_env=EXAMPLES):
        embed(**arguments)
