"""The start-up check notices each field that is not where the native loop would read it."""

import pytest

import lanewise as lw
from lanewise.runtime import layouts


@pytest.mark.parametrize(
    "field", ["HEAD", "TYPE", "DATA", "RANK", "SHAPE", "DTYPE", "FLAGS", "DTYPE_LETTERS"]
)
def test_a_moved_field_is_refused(field, monkeypatch):
    layouts.check()
    monkeypatch.setattr(layouts, field, getattr(layouts, field) + (1 if field == "SHAPE" else -1))
    with pytest.raises(lw.UnsupportedError, match="NumPy"):
        layouts.check()
