import sys

import pytest

from workbench import cli


@pytest.fixture
def workbench(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["workbench", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, "".join(capsys.readouterr())

    monkeypatch.setattr(sys, "path", list(sys.path))
    return run
