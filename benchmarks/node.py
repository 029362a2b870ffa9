"""Runs a WebAssembly export, or onnxruntime-web, in a process of Node."""

import base64
import functools
import json
import shutil
import subprocess
import weakref
from pathlib import Path

import numpy as np

from lanewise.export import web


@functools.cache
def is_installed():
    """In a version in which the loader can read a file."""
    command = "node", "-e", "process.getBuiltinModule('node:fs')"
    return (
        bool(shutil.which("node")) and not subprocess.run(command, capture_output=True).returncode
    )


class ScriptError(Exception):
    """What a run threw, and the model's error code if it has one."""


class Node:
    """`exported` describes the tensors. With `peer` (a module and a model), that runs instead."""

    def __init__(self, exported, peer=()):
        self._inputs, self._outputs = exported.inputs, exported.outputs
        files = peer or [exported.object_path.with_suffix(".mjs")]
        command = "node", Path(__file__).with_suffix(".mjs"), *files
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, self._process.communicate)

    def _ask(self, **request):
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        self._process.stdin.flush()
        answer = json.loads(self._process.stdout.readline())
        if "error" in answer:
            raise ScriptError(answer["error"], answer.get("code"))
        return answer

    def run(self, arrays):
        inputs = [
            web.described(tensor)
            | {"array": web.array_type(tensor.dtype)}
            | {"bytes": base64.b64encode(array.tobytes()).decode()}
            for tensor, array in zip(self._inputs, arrays, strict=True)
        ]
        given = self._ask(inputs=inputs)["outputs"]
        outputs = ((given[tensor.name], tensor.dtype.numpy) for tensor in self._outputs)
        return [
            np.frombuffer(base64.b64decode(output["bytes"]), dtype).reshape(output["dims"])
            for output, dtype in outputs
        ]

    def repeat(self, count):
        """The latest run, that many times more."""
        self._ask(repeats=count)
