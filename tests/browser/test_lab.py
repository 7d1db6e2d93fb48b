"""One visit to JupyterLab: starting it and a kernel costs more than all the steps together."""

import re
import shutil

import pytest

from tests.support import ROW_SUM

expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")

TUNER = """
import os, time

@row_sum.impl(BLOCK=[32, 64, 48], skip=[0, 8])
def skipping(x, out, *, BLOCK=64, skip=0):
    tiled.function(x[..., skip:], out[:, skip:], BLOCK=BLOCK)

def timer(run, config):
    while config["BLOCK"] == 32 and not os.path.exists("gate"):
        time.sleep(0.05)
    return config["BLOCK"] / 8

wb.tuner(skipping, tokens=3, peers=False, timer=timer, store="store.jsonl", timeout=600)
"""
CELLS = [
    ROW_SUM,
    "wb.trace(tiled, tokens=2, hidden=40)",
    TUNER,
    'print("answers", 6 * 7)',
    "%%cuda\n__global__ void fill(float* x) {\n  x[0] = missing;\n}",
]


def test_a_kernel_is_stepped_through_and_tuned(tmp_path):
    import nbformat

    from tests.browser import lab

    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c.strip()) for c in CELLS], metadata=kernel)
    nbformat.write(notebook, tmp_path / "visit.ipynb")
    with lab.served(tmp_path) as address, lab.browser_page(CHROMIUM, height=3400) as page:
        lab.run_all(page, address("visit.ipynb"))
        try:
            expect(page.locator(".jp-OutputArea").last).to_contain_text("cell.cu(3): error")
            move_the_stepper(page.locator(".wb-stepper"))
            change_a_control(page.locator(".wb-tuner"))
            sweep(page, page.locator(".wb-tuner"), tmp_path)
            light = text_colours(page)
            lab.choose_from_menu(page, "Settings", "Theme", "JupyterLab Dark")
            expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
            assert max(light) < 100 < 180 < min(text_colours(page))
        finally:
            page.screenshot(path=tmp_path / "last.png")


def move_the_stepper(stepper):
    expect(stepper).to_contain_text("Step 0: kernel")
    stepper.get_by_role("button", name="Step").click()
    expect(stepper).to_contain_text("columns int32 [64], 0 to 63")
    track = stepper.locator(".noUi-base")
    track.click(position={"x": track.bounding_box()["width"] * 5 / 8, "y": 2})
    expect(stepper).to_contain_text(re.compile("Step 5: kernel . add"))
    stepper.locator(".noUi-handle").press("End")
    expect(stepper).to_contain_text("stores 40 of out, 24 masked off")


def change_a_control(tuner):
    expect(tuner.locator(".wb-verdict")).to_contain_text("No mismatch")
    tuner.get_by_label("skip").select_option("8")
    expect(tuner.locator(".wb-verdict")).to_contain_text(re.compile(r"Rejected.*skip=8.*is wrong: out\[0, 0\]"))


def sweep(page, tuner, folder):
    pane = tuner.locator(".wb-sweep")
    pane.get_by_role("button", name="Start sweep").click()
    expect(pane.locator(".heatmap-label").get_by_text("8.00")).to_be_visible()

    cell = page.locator(".jp-CodeCell").nth(3)
    cell.locator(".cm-content").fill('print("answers", 7 * 8)')
    cell.locator(".cm-content").press("Control+Enter")
    expect(cell.locator(".jp-OutputArea")).to_contain_text("answers 56")
    expect(pane).to_contain_text("Sweep running")

    pane.get_by_role("button", name="Stop").click()
    expect(pane).to_contain_text("Sweep stopped")
    (folder / "gate").touch()
    pane.get_by_role("button", name="Resume sweep").click()
    expect(pane).to_contain_text("Sweep finished")
    expect(pane).to_contain_text("wrong: 2 configs")

    winner = pane.locator(".heatmap-label").get_by_text("4.00 ★")
    winner.click(force=True)  # plotly's own layer lies over it, and takes the click
    expect(tuner.locator(".wb-assembly")).to_be_visible()
    expect(tuner.locator(".wb-assembly")).to_contain_text(re.compile("Assembly of skipping.*BLOCK=32, skip=0"))

    pane.get_by_role("textbox").fill("table.json")
    pane.get_by_role("button", name="Export table").click()
    expect(pane).to_contain_text("Wrote the table to table.json")
    assert '"BLOCK": 32' in (folder / "table.json").read_text()


def text_colours(page):
    """The red of each kind of text."""
    places = {".wb-stepper b": "color", ".wb-verdict b": "color", ".wb-tuner .ytick text": "fill"}
    styles = [page.locator(p).first.evaluate(f"e => getComputedStyle(e).{kind}") for p, kind in places.items()]
    return [int(re.search(r"\d+", style)[0]) for style in styles]
