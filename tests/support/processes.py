"""For tests that need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path


def in_new_process(module, script):
    """What the script prints. It sees the names of this test module."""
    command = [sys.executable, "-W", "ignore", "-c", f"from {module} import *\n{script}"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    }
    return subprocess.check_output(command, env=environment, text=True, timeout=600).strip()
