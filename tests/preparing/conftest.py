import contextlib
import logging

import pytest

from lanewise.jit import llvm
from lanewise.runtime import runner


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where models are prepared, and served from."""
    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path / "prepared"))
    return tmp_path / "prepared"


@pytest.fixture
def no_compiling(monkeypatch):
    def refuse(*_):
        raise AssertionError("this call compiles")

    @contextlib.contextmanager
    def refusing():
        with monkeypatch.context() as patch:
            patch.setattr(runner, "_plan", refuse)
            patch.setattr(llvm, "object_code", refuse)
            yield

    return refusing


@pytest.fixture
def said(caplog):
    """Gives the level and the text of the last miss that was logged."""
    caplog.set_level(logging.INFO, "lanewise")
    return lambda: (caplog.records[-1].levelname, caplog.records[-1].getMessage())
