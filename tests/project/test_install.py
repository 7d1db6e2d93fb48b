"""The installed package, away from the checkout. Its dependencies are borrowed from this environment."""

import importlib.util
import os
import re
import site
import socket
import subprocess
import time
import urllib.error
import urllib.request
import venv

import pytest

from tests.support import ROOT, python

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["hatchling", "jupyterlab"])), reason="needs hatchling and JupyterLab"
)


@pytest.fixture(scope="module", params=["wheel", "git URL"])
def installed(request, tmp_path_factory):
    """Runs a program from an environment that has the workbench."""
    if request.param == "git URL" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    folder = tmp_path_factory.mktemp("installed")
    venv.create(folder / "env")
    (packages,) = (folder / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    for libraries in importlib.util.find_spec("nvidia").submodule_search_locations[:1]:
        (packages / "nvidia").symlink_to(libraries)  # NVRTC is looked for in the environment itself
    source = f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        python("-m", "build", "--no-isolation", "--outdir", folder, ROOT)  # by way of the source archive
        (source,) = folder.glob("*.whl")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def start(program, *args, **options):
        command = [folder / "env" / "bin" / program, *args]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, **{"cwd": folder, "env": environment} | output | options)

    finish(start("python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", source))
    return start


def finish(process):
    said = process.communicate()[0]
    assert process.returncode == 0, said
    return said


def test_check_runs_with_the_shipped_sources_tables_and_recordings(installed):
    assert "no mismatch" in finish(installed("workbench", "check", "sum_reduce", "-c", "tokens=2", "-c", "hidden=64"))
    script = """
import pathlib, serving_kernels as sk, workbench as wb
print(sk.runtime.tuned_choice("topk_postprocess", "sm_90", {"top_k": 8, "tokens": 1}).origin)
print(pathlib.Path(wb.__file__).with_name("recorded").joinpath("bench.json").resolve(strict=True))
wb.ops["apply_bitmask"].inputs(1)
"""
    assert finish(installed("python", "-c", script)).count("/env/lib/") == 2


def test_lab_keeps_edits_and_serves_on_loopback_with_a_token(installed, tmp_path):
    finish(installed("workbench", "lab", "--copy-only", cwd=tmp_path))
    first, second, *_ = sorted((tmp_path / "workbench-notebooks").glob("*.ipynb"))
    first.write_text(edited := first.read_text().replace("Start here", "My notes"))
    second.unlink()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    with installed("workbench", "lab", "--no-browser", f"--port={port}", cwd=tmp_path) as server:
        try:
            token = next(m[1] for line in server.stdout if (m := re.search(rf"127.0.0.1:{port}/\S*token=(\w+)", line)))
            assert "My notes" in fetch(port, f"api/contents/{first.name}?token={token}")[1]
            assert fetch(port, f"?token={token}")[0].partition("?")[0].endswith(f"/lab/tree/{first.name}")
            with pytest.raises(urllib.error.HTTPError, match="403"):
                fetch(port, f"api/contents/{first.name}")
        finally:
            server.terminate()
    assert (first.read_text(), second.exists()) == (edited, True)


def fetch(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(100):  # Jupyter prints its address just before it listens
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.2)
    with opener.open(f"http://127.0.0.1:{port}/{path}", timeout=60) as response:
        return response.url, response.read().decode()
