"""Each runtime's way to open a model. It gives a function from inputs to outputs.

A runtime is imported only in the process that times it.
"""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

Run = Callable[[dict[str, Any]], Any]


def _session(module: Any, path: Path, threads: int, **choices: Any) -> Run:
    options = module.SessionOptions(**choices)
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = module.InferenceSession(path, options)
    return lambda feeds: session.run(None, feeds)


def _openvino(module: Any, path: Path, threads: int, precision: str | None = "f32") -> Run:
    """Without a `precision` it takes its own default: bfloat16, where the processor has that."""
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        **({"INFERENCE_PRECISION_HINT": precision} if precision else {}),
        "ENABLE_HYPER_THREADING": True,  # or it may take fewer threads than the others get
    }
    request = module.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True)


def _interpreter(module: Any, path: Path, threads: int) -> Run:
    interpreter = module.Interpreter(model_path=str(path), num_threads=threads)
    interpreter.allocate_tensors()
    first = interpreter.get_input_details()[0]["index"]
    last = interpreter.get_output_details()[0]["index"]

    def run(feeds: dict[str, Any]) -> Any:
        interpreter.set_tensor(first, *feeds.values())
        interpreter.invoke()
        return interpreter.get_tensor(last)

    return run


def _micro(module: Any, path: Path, threads: int) -> Run:
    interpreter = module.Interpreter.from_file(str(path), arena_size=1 << 24)

    def run(feeds: dict[str, Any]) -> Any:
        interpreter.set_input(*feeds.values(), 0)
        interpreter.invoke()
        return interpreter.get_output(0)

    return run


# By a model's suffix: each runtime's module, and its opener.
RUNTIMES: dict[str, dict[str, tuple[str, Callable[..., Run]]]] = {
    ".onnx": {
        "lanewise": ("lanewise", _session),
        "onnxruntime": ("onnxruntime", _session),
        "openvino": ("openvino", _openvino),
    },
    ".tflite": {
        "lanewise": ("lanewise", _interpreter),
        "litert": ("ai_edge_litert.interpreter", _interpreter),
        "tflite-micro": ("tflite_micro.python.tflite_micro.runtime", _micro),
    },
}


def module_of(runtime: str, path: Path) -> Any:
    return importlib.import_module(RUNTIMES[path.suffix][runtime][0])


def open_model(runtime: str, path: Path, threads: int, **choices: Any) -> Run:
    return RUNTIMES[path.suffix][runtime][1](module_of(runtime, path), path, threads, **choices)
