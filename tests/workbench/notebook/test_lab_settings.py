import json
import os

import pytest

from workbench.cli._lab import lab_command

get_app_dir = pytest.importorskip("jupyterlab.commands", reason="JupyterLab is not installed").get_app_dir
get_settings = pytest.importorskip("jupyterlab_server.settings_utils").get_settings


@pytest.mark.parametrize("own", [{}, {"codeCellConfig": {"lineNumbers": False}}])
def test_line_numbers_are_a_default_beside_the_users_own_settings(monkeypatch, tmp_path, own):
    saved = tmp_path / "@jupyterlab/notebook-extension/tracker.jupyterlab-settings"
    saved.parent.mkdir(parents=True)
    saved.write_text(json.dumps(own))
    monkeypatch.setenv("JUPYTER_CONFIG_PATH", str(tmp_path))
    monkeypatch.setenv(*lab_command(tmp_path, [])[1].split("=", 1))
    schemas = os.path.join(get_app_dir(), "schemas")
    found, _ = get_settings(str(tmp_path), schemas, str(tmp_path), "@jupyterlab/notebook-extension:tracker")
    assert found["schema"]["properties"]["codeCellConfig"]["default"]["lineNumbers"] is True
    assert found["settings"] == own
    assert os.environ["JUPYTER_CONFIG_PATH"].split(os.pathsep)[0] == str(tmp_path)
