"""Two visits to JupyterLab. Each has many steps, since starting a kernel costs more than any of them."""

import re
import shutil

import pytest

from tests.support import ROW_SUM, wait_until

expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")

HELPER = "@triton.jit\ndef add(first, second):\n    return first + second"
TUNER = """
import os, time

@row_sum.impl(BLOCK=[32, 64], skip=[0, 8])
def skipping(x, out, *, BLOCK=64, skip=0):
    tiled.function(x[..., skip:], out[:, skip:], BLOCK=BLOCK)

def timer(run, config):
    while config["BLOCK"] == 32 and not os.path.exists("gate"):
        time.sleep(0.05)
    return config["BLOCK"] / 8

panels.append(wb.tuner(skipping, tokens=3, peers=False, timer=timer, store="store.jsonl", timeout=600))
panels[-1]
"""
CELLS = {
    "op": ROW_SUM + "panels = []",
    "trace": "wb.trace(tiled, tokens=2, hidden=40)",
    "helper": HELPER,
    "tuner": TUNER,
    "scratch": "%%cuda\n__global__ void fill(float* x) {\n  x[0] = missing;\n}",
}
AT = {name: index for index, name in enumerate(CELLS)}
# The page notices that an output is gone when it next updates it.
WATCH_FIRST_PANEL = """
panels[0].controls["skip"].value = 0
panels[0].buttons["start"].observe(lambda _: open("stopped", "w").close(), "disabled")
"""
PROGRESS = """
import time
from workbench.views import progress_bar
with progress_bar("waiting") as progress:
    while not os.path.exists("done"):
        progress.advance()
        time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def lab():
    from tests.browser import lab

    return lab


@pytest.fixture(scope="module")
def server(lab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with lab.served(folder) as address:
        yield address, folder


@pytest.fixture
def open_notebook(lab, server, tmp_path):
    address, folder = server
    with lab.browser_page(CHROMIUM) as page:
        yield lambda name, cells: lab.Notebook(page, address, folder / name, cells)
        page.screenshot(path=tmp_path / "last.png")


def test_a_kernel_is_stepped_through_edited_and_tuned_across_reloads_and_a_restart(open_notebook):
    notebook = open_notebook("visit.ipynb", CELLS.values())
    page, tuner = notebook.page, notebook.page.locator(".wb-tuner")
    notebook.choose("Run", "Run All Cells")
    expect(notebook.cell(AT["scratch"])).to_contain_text("cell.cu(3): error")
    move_the_stepper(page.locator(".wb-stepper"))
    change_a_control(tuner)
    clear_the_output_during_a_sweep(notebook, tuner)
    rerun_the_cell_during_a_sweep(notebook, tuner)
    reload_during_a_sweep(notebook, tuner)
    choose_and_export(notebook, tuner)
    edit_the_kernel(notebook, tuner)
    restart(notebook)


@pytest.mark.no_gpu
def test_a_large_map_opens_under_load_fits_a_laptop_and_suits_the_dark_theme(lab, open_notebook):
    imports = "import os\nimport workbench as wb"
    notebook = open_notebook("load.ipynb", [imports, 'wb.tuner(wb.ops["topk_route"])', PROGRESS])
    page, tuner = notebook.page, notebook.page.locator(".wb-tuner")
    notebook.run(0)
    with lab.cpu_load(page):
        for _ in range(2):
            notebook.run(1)
            expect(tuner.locator(".wb-map").get_by_text("★").first).to_be_visible()
        tuner.get_by_role("button", name="Start sweep").click()
        tuner.get_by_role("button", name="Stop").click()
        expect(tuner.locator(".wb-status")).to_contain_text("Sweep stopped")
    assert tuner.locator(".wb-map tr").count() > 20  # more than it has room for
    room = page.locator(".jp-NotebookPanel-notebook").bounding_box()["height"]
    assert notebook.cell(1).bounding_box()["height"] < room

    light = text_colours(tuner)
    notebook.use_dark_theme()
    assert max(light) < 100 < 180 < min(text_colours(tuner))

    notebook.cell(2).locator(".cm-content").press("Control+Enter")
    expect(notebook.cell(2).locator(".jp-RenderedHTML")).to_contain_text("waiting")
    (notebook.path.parent / "done").touch()
    expect(notebook.cell(2).locator(".jp-OutputArea-output")).to_have_count(0)


def move_the_stepper(stepper):
    expect(stepper).to_contain_text("Step 0: kernel")
    stepper.get_by_role("button", name="Step").click()
    expect(stepper).to_contain_text("columns int32 [64], 0 to 63")
    track = stepper.locator(".noUi-base")
    track.click(position={"x": track.bounding_box()["width"] * 5 / 8, "y": 2})
    expect(stepper).to_contain_text(re.compile("Step 5: kernel . add"))


def change_a_control(tuner):
    expect(tuner.locator(".wb-verdict")).to_contain_text("No mismatch")
    tuner.get_by_label("skip").select_option("8")
    expect(tuner.locator(".wb-verdict")).to_contain_text(re.compile(r"Rejected.*skip=8.*is wrong: out\[0, 0\]"))


def start_a_sweep_that_hangs(tuner):
    tuner.get_by_role("button", name="Start sweep").click()
    expect(tuner.locator(".wb-map").get_by_text("8.00")).to_be_visible()


def clear_the_output_during_a_sweep(notebook, tuner):
    start_a_sweep_that_hangs(tuner)
    notebook.cell(AT["tuner"]).locator(".cm-content").click()
    notebook.choose("Edit", "Clear Cell Output")
    notebook.run(AT["scratch"], WATCH_FIRST_PANEL)
    wait_until((notebook.path.parent / "stopped").exists)
    notebook.run(AT["tuner"])


def rerun_the_cell_during_a_sweep(notebook, tuner):
    start_a_sweep_that_hangs(tuner)
    notebook.run(AT["tuner"])
    notebook.run(AT["scratch"], "print(panels[1].wait(120))")
    expect(notebook.cell(AT["scratch"])).to_contain_text("Sweep stopped")
    expect(tuner.locator(".wb-status")).to_contain_text("Sweep not started")


def reload_during_a_sweep(notebook, tuner):
    start_a_sweep_that_hangs(tuner)
    notebook.save()
    notebook.reload()
    expect(tuner.locator(".wb-map").get_by_text("8.00")).to_be_visible()
    expect(notebook.cell(AT["tuner"]).locator(".wb-still")).to_be_hidden()
    tuner.get_by_role("button", name="Stop").click()
    expect(tuner.locator(".wb-status")).to_contain_text("Sweep stopped")
    (notebook.path.parent / "gate").touch()
    tuner.get_by_role("button", name="Resume sweep").click()
    expect(tuner.locator(".wb-status")).to_contain_text("Sweep finished")


def choose_and_export(notebook, tuner):
    tuner.locator(".wb-map").get_by_text("★ 4.00").click()
    expect(tuner.locator(".wb-verdict")).to_contain_text(re.compile("No mismatch.*BLOCK=32, skip=0"))
    expect(tuner.locator(".wb-chosen")).to_contain_text("4.00")
    tuner.get_by_role("textbox").fill("table.json")
    tuner.get_by_role("button", name="Export table").click()
    expect(tuner.locator(".wb-status")).to_contain_text("Wrote the table to table.json")
    assert '"BLOCK": 32' in (notebook.path.parent / "table.json").read_text()
    for tab, text in {"Assembly": "BLOCK=32, skip=0", "Rejected (2)": "wrong: 2 configs"}.items():
        tuner.get_by_role("tab", name=tab).click()
        expect(tuner.locator(".wb-pane:visible")).to_contain_text(text)


def edit_the_kernel(notebook, tuner):
    notebook.run(AT["helper"], HELPER.replace("+", "-"))
    expect(tuner.locator(".wb-verdict")).to_contain_text(re.compile("Rejected.*version 2"))
    expect(tuner.locator(".wb-map")).to_have_count(0)
    expect(tuner.get_by_role("button", name="Export table")).to_be_disabled()
    tuner.get_by_role("tab", name="History").click()
    expect(tuner.locator(".wb-history")).to_contain_text(re.compile("v2.*Rejected.*v1.*No mismatch.*4.00"))
    expect(tuner.locator(".wb-diff")).to_contain_text("+ return first - second")


def restart(notebook):
    """The stills must have followed the changes since the reload."""
    stepper, stills = notebook.page.locator(".wb-stepper"), notebook.page.locator(".wb-still")
    stepper.locator(".noUi-handle").press("End")
    expect(stills.first).to_contain_text("stores 40 of out, 24 masked off")
    notebook.restart_kernel()
    expect(stills.last).to_be_visible()
    expect(notebook.page.locator(".wb-tuner")).to_be_hidden()
    notebook.save()
    notebook.reload()
    for still, text in ((stills.first, "stores 40 of out"), (stills.last, re.compile("Rejected.*version 2"))):
        expect(still).to_be_visible()
        expect(still).to_contain_text(text)
    expect(error := notebook.cell(AT["tuner"]).get_by_text("model not found")).to_be_attached()
    expect(error).to_be_hidden()


def text_colours(tuner):
    """The red of each kind of text."""
    places = (".wb-title b", ".wb-best b", ".wb-map th", ".wb-map td:last-child")
    styles = [tuner.locator(place).first.evaluate("e => getComputedStyle(e).color") for place in places]
    return [int(re.search(r"\d+", style)[0]) for style in styles]
