"""JupyterLab as `workbench lab` starts it, in a real browser."""

import contextlib
import os
import socket
import subprocess
import sys
import time
import uuid

from playwright.sync_api import expect, sync_playwright

# A cell may have to import torch on a busy machine.
PATIENCE_MS = 180_000


@contextlib.contextmanager
def served(folder):
    """Yields a function from a notebook's name to its address. The user's own Jupyter settings are left out."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = uuid.uuid4().hex
    own = {f"JUPYTER_{kind}_DIR": str(folder / ".jupyter" / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    options = ["--no-browser", f"--port={port}", "--port-retries=0", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--log-level=ERROR"]
    command = [sys.executable, "-m", "workbench", "lab", "--dir", folder, *options]
    with subprocess.Popen(command, env=os.environ | own | {"JUPYTER_TOKEN": token}) as server:
        try:
            while not _is_listening(port):
                assert server.poll() is None, "JupyterLab did not start"
                time.sleep(0.2)
            yield lambda name: f"http://127.0.0.1:{port}/doc/tree/{name}?token={token}&reset"
        finally:
            server.terminate()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def browser_page(chromium, height):
    """Lab draws only the cells in view, so the page should be as high as the notebook."""
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(viewport={"width": 1500, "height": height})
        page.set_default_timeout(PATIENCE_MS)
        yield page


def choose_from_menu(page, menu, *items):
    page.locator(".lm-MenuBar").get_by_text(menu, exact=True).click()
    for item in items:
        page.locator(".lm-Menu").get_by_text(item, exact=True).click()


def run_all(page, address):
    page.goto(address)
    expect(page.locator(".jp-StatusBar-Widget")).to_contain_text("| Idle")
    choose_from_menu(page, "Run", "Run All Cells")
