"""Random calls of every array function; see `array_checks`."""

import os
import subprocess
import sys

import pytest
from support import array_checks


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("check", array_checks.CHECKS, ids=lambda check: check.__name__)
def test_random_calls(check, seed):
    array_checks.run(check, seed)


@pytest.mark.slow
@pytest.mark.parametrize(("level", "seed"), [("", 5), ("x86-64-v3", 100), ("x86-64-v2", 200)])
def test_more_calls_at_each_vector_width(level, seed):
    command = [sys.executable, array_checks.__file__, str(seed), "10" if level else "25"]
    environment = os.environ | {"LANEWISE_CPU": level}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-100:] + done.stderr
