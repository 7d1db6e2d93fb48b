"""JupyterLab as `workbench lab` starts it, in a real browser."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import uuid

import nbformat
from playwright.sync_api import expect, sync_playwright

# A cell may have to import torch on a busy machine.
PATIENCE_MS = 180_000
# Draw the cells that are out of view too, and cover none with a question about news.
_SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false"},
}


@contextlib.contextmanager
def served(folder):
    """Yields a function from a notebook's name to its address. The user's own Jupyter settings are left out."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = uuid.uuid4().hex
    own = {f"JUPYTER_{kind}_DIR": str(folder / ".jupyter" / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    for name, values in _SETTINGS.items():
        settings = folder / ".jupyter/CONFIG/lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        settings.parent.mkdir(parents=True, exist_ok=True)
        settings.write_text(json.dumps(values))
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
def browser_page(chromium):
    """A page of a laptop's size."""
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(PATIENCE_MS)
        page.on("dialog", lambda dialog: dialog.accept())  # leaving a notebook that has changed
        yield page


@contextlib.contextmanager
def cpu_load(page):
    """Keep two cores busy, and slow the page's own thread down too."""
    devtools = page.context.new_cdp_session(page)
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        devtools.send("Emulation.setCPUThrottlingRate", {"rate": 3})
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
        devtools.send("Emulation.setCPUThrottlingRate", {"rate": 1})


class Notebook:
    """A notebook that is open in the page, with a kernel of its own."""

    def __init__(self, page, address, path, cells):
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        cells = [nbformat.v4.new_code_cell(cell.strip()) for cell in cells]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)
        self.page, self.path = page, path
        page.goto(address(path.name))
        self._wait_until_idle()

    def _wait_until_idle(self):
        expect(self.page.locator(".jp-StatusBar-Widget")).to_contain_text("| Idle")

    def cell(self, index):
        return self.page.locator(".jp-CodeCell").nth(index)

    def run(self, index, source=None):
        """Run a cell, after replacing its source if one is given, and wait for it to end."""
        cell = self.cell(index)
        prompt, editor = cell.locator(".jp-InputPrompt"), cell.locator(".cm-content")
        before = prompt.text_content()
        if source is not None:
            editor.fill(source.strip())
        editor.press("Control+Enter")
        expect(prompt).to_have_text(re.compile(rf"^(?!{re.escape(before)}$)\[\d+\]:"))

    def choose(self, menu, *items):
        self.page.locator(".lm-MenuBar").get_by_text(menu, exact=True).click()
        for item in items:
            self.page.locator(".lm-Menu").get_by_text(item, exact=True).click()

    def save(self):
        with self.page.expect_response(lambda r: r.request.method == "PUT" and f"contents/{self.path.name}" in r.url):
            self.page.keyboard.press("Control+s")

    def reload(self):
        self.page.reload()
        self._wait_until_idle()

    def restart_kernel(self):
        self.choose("Kernel", "Restart Kernel…")
        with self.page.expect_response(lambda response: "/restart" in response.url):
            self.page.locator(".jp-Dialog .jp-mod-accept").click()

    def use_dark_theme(self):
        self.choose("Settings", "Theme", "JupyterLab Dark")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)
