"""A streaming chat with SmolLM2-135M-Instruct, in 4 bits, that shows its tokens per second.

pip install huggingface_hub tokenizers torch transformers
python -m examples.chat

Run it from the repository's root. The first run installs onnxruntime-genai's model builder in an
environment of its own, and exports the model with it.
"""

import sys
import time
from collections.abc import Iterable, Iterator

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import lanewise as lw
from benchmarks.decoder_exports import SMOLLM, exported
from lanewise.errors import printable

MODEL = "smollm-genai-int4"  # or "smollm-genai-float32"
CAPACITY = 4096  # tokens of a whole conversation
LONGEST_ANSWER = 512
CHOICES = 40  # the likeliest tokens, among which the next is drawn
TEMPERATURE = 0.7
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


class Chat:
    """Each layer's past and present are one buffer, so a token only writes its own row."""

    def __init__(self) -> None:
        self.random = np.random.default_rng()
        self.tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM, "tokenizer.json"))
        self.tokenizer.encode_special_tokens = True  # what a user types stays text
        self.start, self.end = map(self.tokenizer.token_to_id, ("<|im_start|>", "<|im_end|>"))
        self.session = lw.InferenceSession(exported(MODEL))
        self.binding = self.session.io_binding()
        self.binding.bind_output("logits")
        for port in self.session.get_inputs():
            if port.name.startswith("past"):
                buffer = np.zeros((1, port.shape[1], CAPACITY, 64), np.float32)
                value = lw.OrtValue.ortvalue_from_numpy(buffer)
                self.binding.bind_ortvalue_input(port.name, value)
                self.binding.bind_ortvalue_output(
                    port.name.replace("past_key_values", "present"), value
                )
        self.length = 0  # of the cache

    def encoded(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    def turn(self, role: str, text: str) -> list[int]:
        return [self.start, *self.encoded(f"{role}\n{text}"), self.end, *self.encoded("\n")]

    def next_token(self, tokens: list[int]) -> int:
        """Add these to the conversation, and draw the one that follows."""
        self.length += len(tokens)
        self.binding.bind_cpu_input("input_ids", np.array([tokens], np.int64))
        self.binding.bind_cpu_input("attention_mask", np.ones((1, self.length), np.int64))
        self.session.run_with_iobinding(self.binding)
        logits = self.binding.get_outputs()[0].numpy()[0, -1]
        scores, candidates = lw.log_softmax_top_k(logits, CHOICES)
        # The best of scores with Gumbel's noise is a draw from their softmax.
        noise = TEMPERATURE * self.random.gumbel(size=CHOICES)
        return int(candidates[np.argmax(scores + noise)])

    def answer(self, question: str) -> Iterator[int]:
        """A conversation that has no room for another turn starts over."""
        asked = [*self.turn("user", question), self.start, *self.encoded("assistant\n")]
        opening, closing = self.turn("system", SYSTEM), [self.end, *self.encoded("\n")]
        room = CAPACITY - LONGEST_ANSWER - len(asked)
        if room < len(opening):
            raise ValueError(f"a question of {len(asked)} tokens leaves no room for an answer")
        if self.length + len(closing) > room:
            self.length = 0
        token = self.next_token([*(closing if self.length else opening), *asked])
        for _ in range(LONGEST_ANSWER):
            if token == self.end:
                return
            yield token
            token = self.next_token([token])


def show(chat: Chat, question: str) -> None:
    stream, times = DecodeStream(skip_special_tokens=True), [time.perf_counter()]
    for token in chat.answer(question):
        times.append(time.perf_counter())
        lines = (stream.step(chat.tokenizer, token) or "").split("\n")
        print(*map(printable, lines), sep="\n", end="", flush=True)
    if len(times) > 2:
        speed = 1 / np.median(np.diff(times[1:]))
        print(
            f"\n[first token after {times[1] - times[0]:.2f} s, then {speed:.0f} tokens a second]",
            end="",
        )
    print()


def main(questions: Iterable[str]) -> None:
    chat = Chat()
    print("> ", end="", flush=True)
    for question in questions:
        try:
            show(chat, question.strip())
        except ValueError as error:
            print(error)
        print("> ", end="", flush=True)


if __name__ == "__main__":
    main(sys.stdin)
