"""Drives the exported decoders as their users do, with either runtime."""

import functools
import importlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks import zoo
from benchmarks.decoder_exports import SMOLLM, exported

Array = np.ndarray[Any, np.dtype[Any]]

_STEPS = 8  # that a timed cache grows by before it starts over
_ENCODED = {"whisper-tiny": 1500, "t5-small": 200}  # positions of the encoder's output
_HEADS = {"smollm": 30 * 3, "whisper": 4 * 6, "t5": 6 * 8}  # of keys, in all layers
_HEAD_SIZE = 64
_QUESTION = "Explain in detail how a harbour works, from a ship's arrival to its departure."


@functools.lru_cache(1)
def open_decoder(runtime: str, model: str, threads: int) -> Any:
    module = importlib.import_module(runtime)
    options = module.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return module.InferenceSession(exported(model), options)


class Decoder:
    """One batch of sequences, whose cache holds `past` random positions at first.

    With a `capacity`, each layer's past and present are bound to one buffer of that many positions,
    as onnxruntime-genai does. Without, each step's presents are fed to the next.
    """

    def __init__(
        self,
        runtime: str,
        model: str,
        threads: int,
        batch: int = 1,
        past: int = 0,
        capacity: int = 0,
    ) -> None:
        self.session = open_decoder(runtime, model, threads)
        self._batch, self._past, self.length = batch, past, past
        self._ports = {port.name: port.shape for port in self.session.get_inputs()}
        encoded, random = _ENCODED.get(model, 0), np.random.default_rng(0).standard_normal
        self._first: dict[str, Array] = {}
        for name, shape in self._ports.items():
            if name.startswith("past"):
                length = encoded if "encoder" in name else capacity or past
                self._first[name] = np.tile(
                    random((length, _HEAD_SIZE), np.float32), (batch, shape[1], 1, 1)
                )
            elif name == "encoder_hidden_states":
                self._first[name] = random((batch, encoded, shape[2]), np.float32)
            elif name == "encoder_attention_mask":
                self._first[name] = np.ones((batch, encoded), np.int64)
            elif name == "use_cache_branch":
                self._first[name] = np.array([True])
        self._feeds = dict(self._first)
        self._pasts = [name for name in self._first if "past" in name and "encoder" not in name]
        self._presents = [name.replace("past_key_values", "present") for name in self._pasts]
        self._binding = self.session.io_binding() if capacity else None
        for name, present in zip(self._pasts, self._presents, strict=True) if capacity else ():
            value = importlib.import_module(runtime).OrtValue.ortvalue_from_numpy(self._first[name])
            self._binding.bind_ortvalue_input(name, value)
            self._binding.bind_ortvalue_output(present, value)
        self._logits = np.empty(0, np.float32)
        self._words = self.session.get_outputs()[0].shape[-1]

    def start_over(self) -> None:
        self._feeds, self.length = dict(self._first), self._past

    def step(self, ids: Array) -> Array:
        """The logits of the new tokens."""
        first, self.length = self.length, self.length + ids.shape[1]
        feeds = {"input_ids": ids}
        if "attention_mask" in self._ports:
            feeds["attention_mask"] = np.ones((self._batch, self.length), np.int64)
        if "position_ids" in self._ports:
            feeds["position_ids"] = np.arange(first, self.length)[None].repeat(self._batch, 0)
        if self._binding is None:
            logits, *presents = self.session.run(["logits", *self._presents], self._feeds | feeds)
            self._feeds.update(zip(self._pasts, presents, strict=True))
            return np.asarray(logits)
        for name, array in feeds.items():
            self._binding.bind_cpu_input(name, array)
        if self._logits.shape != (shape := (*ids.shape, self._words)):
            self._logits = np.empty(shape, np.float32)
            self._binding.bind_output(
                "logits", "cpu", 0, np.float32, shape, self._logits.ctypes.data
            )
        self.session.run_with_iobinding(self._binding)
        return self._logits


def greedy_tokens(runtime: str, model: str, capacity: int, count: int) -> list[int]:
    """The likeliest answer to a question."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(zoo.hub_file(SMOLLM, "tokenizer.json")))
    decoder, tokens = Decoder(runtime, model, 1, capacity=capacity), list[int]()
    ids = tokenizer.encode(f"<|im_start|>user\n{_QUESTION}<|im_end|>\n<|im_start|>assistant\n").ids
    while len(tokens) < count:
        tokens += (ids := [int(decoder.step(np.array([ids]))[0, -1].argmax())])
    return tokens


@dataclass(frozen=True)
class Case:
    model: str
    capacity: int
    batch: int
    past: int
    new: int

    def __str__(self) -> str:
        cache = f"shared {self.capacity}" if self.capacity else "growing"
        return f"{self.model}, {cache}, batch {self.batch}, {self.past} + {self.new}"

    @property
    def cache_bytes(self) -> int:
        positions = self.past + _ENCODED.get(self.model, 0)
        return self.batch * positions * _HEADS[self.model.split("-")[0]] * 2 * _HEAD_SIZE * 4

    def decoder(self, runtime: str, threads: int) -> Decoder:
        return Decoder(runtime, self.model, threads, self.batch, self.past, self.capacity)

    def call(self, runtime: str, threads: int) -> Callable[[], object]:
        """Each call is the next step, so that the shapes change as they do in use."""
        decoder, turns = self.decoder(runtime, threads), itertools.count()
        ids = np.random.default_rng(0).integers(100, 30_000, (self.batch, self.new))

        def step() -> None:
            if next(turns) % (_STEPS if self.past else 1) == 0:
                decoder.start_over()
            decoder.step(ids)

        return step
