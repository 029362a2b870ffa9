"""SmolLM2 as onnxruntime-genai's model builder exports it, and the chat example on it."""

import re

import pytest

from benchmarks import decoders

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _needs():
    for package in "huggingface_hub", "tokenizers", "torch", "transformers":
        pytest.importorskip(package)


def test_200_greedy_tokens_are_onnxruntimes():
    def tokens(runtime, capacity):
        return decoders.greedy_tokens(runtime, "smollm-genai-float32", capacity, 200)

    wanted = tokens("onnxruntime", 0)
    assert len(set(wanted)) > 50
    assert tokens("lanewise", 0) == tokens("lanewise", 512) == wanted


def test_the_chat_answers_and_remembers(capsys, monkeypatch):
    from examples import chat

    monkeypatch.setattr(chat, "LONGEST_ANSWER", 40)
    monkeypatch.setattr(chat, "MODEL", "smollm-genai-float32")  # which saves a second export
    monkeypatch.setattr(chat, "TEMPERATURE", 0)
    questions = "What is the capital of France?", "word " * 5000, "Which city did you just name?"
    chat.main(questions)
    first, refused, second = capsys.readouterr().out.split("> ")[1:4]
    assert "Paris" in first and "no room" in refused and "Paris" in second
    assert re.search(r"then \d+ tokens a second", first)

    talk = chat.Chat()
    monkeypatch.setattr(talk, "answer", lambda _: talk.encoded("a\x1b[2Jb\nc"))
    chat.show(talk, "")
    assert capsys.readouterr().out.startswith("a\\u001b[2Jb\nc")
