"""`InferenceSession`."""

import copy
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from lanewise.errors import InvalidInputError, quote
from lanewise.formats import files
from lanewise.profiling.recorder import Recorder, trace
from lanewise.runtime import interrupts
from lanewise.runtime.settings import Settings
from lanewise.session.environment import PROVIDER
from lanewise.session.loaded import LoadedModel, with_dimensions
from lanewise.session.options import RunOptions, SessionOptions
from lanewise.session.values import IOBinding, ModelMetadata, NodeArg, OrtValue

Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None


def _lasting(source: object) -> Path | bytes:
    """The source in a form that outlasts a change of folder, or of the caller's buffer."""
    if isinstance(source, str | os.PathLike):
        return Path(source).absolute()
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    raise InvalidInputError(f"a model is a path or bytes, but it is {type(source).__name__}")


class InferenceSession:
    """An ONNX, TFLite or Circle model, from a path or from its bytes.

    Any number of threads may call `run` at once. A pickled session holds the path or the bytes.
    """

    def __init__(
        self,
        path_or_bytes: files.ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **tuning: object,
    ) -> None:
        self._options = options = copy.deepcopy(sess_options or SessionOptions())
        self.set_providers(providers)
        if options.optimized_model_filepath:
            warnings.warn("Lanewise does not write optimized_model_filepath", stacklevel=2)
        self._source = _lasting(path_or_bytes)
        source = self._source if isinstance(self._source, bytes) else path_or_bytes
        model = with_dimensions(files.load(source), options._dimensions)
        settings = Settings(
            options.intra_op_num_threads, options.memory_limit, precision=options.precision
        )
        self._loaded = LoadedModel(model, settings)
        self._calls = self._loaded.calls
        self._recorder = Recorder(settings) if options.enable_profiling else None

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named tensors, which may be any of the model's. None stands for its outputs."""
        if run_options is not None:
            run_options._check()
            with interrupts.checking(run_options._check):
                return self._loaded.run(output_names, input_feed)
        try:
            if output_names is None:
                call = self._calls[None, *input_feed]
            else:
                call = self._calls[*output_names, None, *input_feed]
            values = input_feed.values()
        except (KeyError, TypeError, AttributeError):
            pass
        else:
            return call(*values)
        return self._loaded.run(output_names, input_feed)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on a new thread, and then call `callback(outputs, user_data, error_message)`."""
        inputs = dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self.run(output_names, inputs, run_options), ""
            except Exception as error:  # a caller waits for the callback, whatever happens
                outputs, message = [], str(error) or repr(error)
            callback(outputs, user_data, message)

        threading.Thread(target=work).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        inputs = {name: value.numpy() for name, value in input_dict_ort_values.items()}
        return [OrtValue(output) for output in self.run(output_names, inputs, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(run_options)

    def reset_state(self) -> None:
        """Set a TFLite model's variables, which last from run to run, back to their start."""
        self._loaded.state.clear()

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg.of(port) for port in self._loaded.model.graph.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(port) for port in self._loaded.model.graph.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg.of(port) for port in self._loaded.model.overridable]

    def get_modelmeta(self) -> ModelMetadata:
        metadata = self._loaded.model.metadata
        given = {f.name: metadata[f.name] for f in fields(ModelMetadata) if f.name in metadata}
        return ModelMetadata(**copy.deepcopy(given))

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Providers = None, provider_options: object = None) -> None:
        """As in onnxruntime, a provider that is not available only causes a warning."""
        for provider in [providers] if isinstance(providers, str) else providers or ():
            if (name := provider if isinstance(provider, str) else provider[0]) != PROVIDER:
                warnings.warn(f"{quote(name)} is not available; using {PROVIDER}", stacklevel=3)

    def enable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    disable_fallback = enable_fallback

    def end_profiling(self) -> str:
        """Write the trace that `enable_profiling` asked for, and give its file's name."""
        if self._recorder is None or self._recorder.stopped:
            return ""
        self._recorder.stop()
        name = f"{self._options.profile_file_prefix}{time.time_ns()}.json"
        Path(name).write_text(trace(self._recorder.events), "utf-8")
        self._recorder.events.clear()
        return name

    def __getstate__(self) -> dict[str, Any]:
        native = ("_loaded", "_calls", "_recorder")
        kept = {name: value for name, value in vars(self).items() if name not in native}
        return kept | {"_state": dict(self._loaded.state)}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        InferenceSession.__init__(self, kept["_source"], kept["_options"])
        self._loaded.state.update(kept.pop("_state"))
        vars(self).update(kept)
