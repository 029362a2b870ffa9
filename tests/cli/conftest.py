import json
import re
import shlex

import pytest

from lanewise.cli import main


@pytest.fixture
def invoke(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder. Gives its JSON, its text, or its one error line."""
    monkeypatch.chdir(tmp_path)

    def run(command, *more, status=0):
        with pytest.raises(SystemExit) as stop:
            main([*shlex.split(command), *map(str, more)])
        out, err = capsys.readouterr()
        assert (stop.value.code or 0) == status, err
        if status in (1, 2):
            assert re.fullmatch("error: .+\n", err)
            return err
        return json.loads(out) if "--json" in command else out

    return run
