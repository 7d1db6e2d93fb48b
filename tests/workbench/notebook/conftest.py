import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from workbench.notebook import register_in_running_shell


@pytest.fixture
def shell(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell puts its own there
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    register_in_running_shell()
    yield shell
    shell.cleanup()
    InteractiveShell.clear_instance()
