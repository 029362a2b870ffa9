import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import zoo
from lanewise import cache

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _needs():
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers")


@pytest.mark.parametrize(
    ("question", "word"), [("What should I cook tonight?", "onions"), ("a young dog", "puppy")]
)
def test_semantic_search_finds_the_meaning(question, word, capsys):
    from examples import semantic_search

    semantic_search.main(question)
    assert word in capsys.readouterr().out.splitlines()[0]


ON_LOCAL_RAY = """
import sys
from examples.ray_embeddings import embed, local_ray
with local_ray(num_cpus=3, object_store_memory=200_000_000):
    embed(*sys.argv[1:], "text", workers=2, cpus=1)
"""

# The example's own command, with a stand-in for Ray that tells what it would start with.
WITHOUT_RAY = """
import os, runpy, sys
from pathlib import Path
from unittest import mock
def init(address, runtime_env, **options):
    print(address, os.environ["RAY_USAGE_STATS_ENABLED"], options["_node_ip_address"])
    print(Path("~/ray_bootstrap_config.yaml").expanduser().read_text())
    print(*runtime_env["env_vars"].values())
    return mock.MagicMock()
sys.modules["ray"] = mock.MagicMock(init=init)
runpy.run_module("examples.ray_embeddings", run_name="__main__")
print(Path.home())
"""


def test_the_ray_example_guards_the_ray_that_it_starts():
    command = [sys.executable, "-c", WITHOUT_RAY, "in", "out"]
    environment = os.environ | {"RAY_ADDRESS": "", "RAY_USAGE_STATS_ENABLED": "1"}
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert printed.splitlines() == ["local 0 127.0.0.1", "{}", *[str(Path.home())] * 2]


def test_ray_gives_the_single_process_result(tmp_path):
    pytest.importorskip("ray")
    import pyarrow as pa
    from huggingface_hub.constants import HF_HUB_CACHE
    from pyarrow import parquet

    from examples.semantic_search import Embedder

    words = zoo.TEXT.split()
    texts = [" ".join(words[n % 40 :][: 1 + n % 13]) for n in range(200)]
    (source := tmp_path / "sentences").mkdir()
    for part in np.split(np.arange(200), 4):
        table = pa.table({"id": part, "text": [texts[n] for n in part]})
        parquet.write_table(table, source / f"{part[0]}.parquet")
    # The guard again, so that Ray asks no metadata address even if the example loses its own.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    local = {
        "HOME": str(tmp_path),
        "USERPROFILE": str(tmp_path),
        "HF_HUB_CACHE": HF_HUB_CACHE,
        "LANEWISE_CACHE_DIR": str(cache.folder()),
        "RAY_ADDRESS": "",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
    }
    command = [sys.executable, "-c", ON_LOCAL_RAY, source, tmp_path / "embedded"]
    subprocess.run(command, cwd=ROOT, env=os.environ | local, check=True, timeout=300)
    result = parquet.read_table(tmp_path / "embedded").sort_by("id").to_pydict()
    assert result["text"] == texts
    np.testing.assert_allclose(result["embedding"], Embedder().embed(texts), atol=1e-5)
