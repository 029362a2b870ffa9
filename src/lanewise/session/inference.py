"""`InferenceSession`."""

import copy
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from pathlib import Path
from typing import Any

from lanewise.errors import InvalidInputError, quote
from lanewise.formats import files
from lanewise.runtime import interrupts, native
from lanewise.runtime.settings import Settings
from lanewise.session.binding import IOBinding, run_bound
from lanewise.session.devices import PROVIDER, OrtDevice, OrtEpDevice, OrtMemoryInfo
from lanewise.session.loaded import LoadedModel
from lanewise.session.opening import open_model
from lanewise.session.options import RunOptions, SessionOptions
from lanewise.session.outputs import Outputs
from lanewise.session.values import ModelMetadata, NodeArg, OrtValue, OrtValueVector

Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None


def _lasting(source: object) -> Path | bytes:
    """The source in a form that outlasts a change of folder, or of the caller's buffer."""
    if isinstance(source, str | os.PathLike):
        return Path(source).absolute()
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    raise InvalidInputError(f"a model is a path or bytes, but it is {type(source).__name__}")


def _profiling() -> Any:
    from lanewise.profiling import recorder  # slow to import, and seldom asked for

    return recorder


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
        self.set_providers(providers or options._providers)
        self._source = _lasting(path_or_bytes)
        source = self._source if isinstance(self._source, bytes) else path_or_bytes
        if options.optimized_model_filepath:
            InferenceSession._write_optimized(source, options, tuning)
        native.prepare()
        model = open_model(source, options)
        self._outputs = Outputs(model, self._source)
        threads = options.intra_op_num_threads
        if isinstance(threads, Integral):
            threads = max(threads, 0)  # as in onnxruntime, a negative count asks for the default
        settings = Settings(threads, options.memory_limit, precision=options.precision)
        self._loaded = LoadedModel(model, settings)
        self._calls = self._loaded.calls
        self._recorder = _profiling().Recorder(settings) if options.enable_profiling else None
        self._profiling_start = time.time_ns() if options.enable_profiling else 0
        # Clients read these, though they are private in onnxruntime too.
        self._model_bytes = source if isinstance(source, bytes) else None
        self._model_path = None if isinstance(source, bytes) else os.fspath(source)
        self._sess_options = options
        self._providers, self._provider_options = self.get_providers(), self.get_provider_options()

    @staticmethod
    def _write_optimized(
        source: files.ModelSource, options: SessionOptions, tuning: Mapping[str, object]
    ) -> None:
        """The file is the work of onnxruntime's optimizer, which `dropin` puts in this place."""
        warnings.warn("Lanewise does not write optimized_model_filepath", stacklevel=3)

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
                return self._run_checked(output_names, input_feed)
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
        return self._run_checked(output_names, input_feed)

    def _run_checked(self, wanted: Sequence[str] | None, feed: Mapping[str, Any]) -> list[Any]:
        if isinstance(feed, Mapping) and any(value is None for value in feed.values()):
            # Clients that serve several models pass None for the inputs that this one lacks.
            declared = {port.name for port in self._loaded.model.graph.inputs}
            feed = {name: v for name, v in feed.items() if v is not None or name in declared}
        return self._loaded.run(wanted, feed)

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

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: Sequence[OrtValue],
        fetch_names: Sequence[str],
        fetches: OrtValueVector,
        fetch_devices: Sequence[OrtDevice],
    ) -> None:
        """The results go into the values that `fetches` holds, or are added if it is empty."""
        if len(feeds) != len(feed_names):
            raise InvalidInputError(f"there are {len(feed_names)} names for {len(feeds)} feeds")
        inputs = dict(zip(feed_names, feeds, strict=True))
        if not fetches:
            fetches.extend(self.run_with_ort_values(fetch_names, inputs, run_options))
            return
        names = fetch_names or [port.name for port in self._loaded.model.graph.outputs]
        if len(fetches) != len(names):
            raise InvalidInputError(f"there are {len(names)} names for {len(fetches)} fetches")
        run_bound(self._loaded, inputs, names, fetches, run_options)

    create_ortvalue_from_shape_and_type = staticmethod(OrtValue.ortvalue_from_shape_and_type)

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
        return self._outputs.described()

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

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self._loaded.model.graph.inputs]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self._loaded.model.graph.outputs]

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        return [OrtEpDevice() for _ in self._loaded.model.graph.inputs]

    def set_providers(self, providers: Providers = None, provider_options: object = None) -> None:
        """As in onnxruntime, a provider that is not available only causes a warning."""
        for provider in [providers] if isinstance(providers, str) else providers or ():
            if (name := provider if isinstance(provider, str) else provider[0]) != PROVIDER:
                warnings.warn(f"{quote(name)} is not available; using {PROVIDER}", stacklevel=3)

    def enable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    disable_fallback = enable_fallback

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start

    def end_profiling(self) -> str:
        """Write the trace that `enable_profiling` asked for, and give its file's name."""
        if self._recorder is None or self._recorder.stopped:
            return ""
        self._recorder.stop()
        name = f"{self._options.profile_file_prefix}{time.time_ns()}.json"
        Path(name).write_text(_profiling().trace(self._recorder.events), "utf-8")
        self._recorder.events.clear()
        return name

    def __getstate__(self) -> dict[str, Any]:
        remade = "_loaded", "_calls", "_recorder", "_outputs", "_model_path", "_profiling_start"
        kept = {name: value for name, value in vars(self).items() if name not in remade}
        return kept | {"_state": copy.deepcopy(self._loaded.state)}  # runs change its arrays

    def __setstate__(self, kept: dict[str, Any]) -> None:
        InferenceSession.__init__(self, kept["_source"], kept["_options"])
        self._loaded.state.update(copy.deepcopy(kept.pop("_state")))
        vars(self).update(kept)
