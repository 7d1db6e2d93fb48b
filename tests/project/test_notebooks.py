import json
import os
import re
import shutil
from unittest import mock
from xml.etree import ElementTree

import nbformat
import pytest
import typer
from nbformat.v4 import new_code_cell, new_notebook, new_output

from scripts import refresh_notebooks
from tests.support import ROOT, python

# The lessons. The notebooks that `workbench new` puts in a folder below assert, and are saved without outputs.
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_saved_with_timings_small_and_with_pictures(path):
    text = path.read_text()
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    figures = [o["data"] for c in cells for o in c["outputs"] if "application/vnd.plotly.v1+json" in o.get("data", {})]
    assert len(text.encode()) < 500_000
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))  # or nbval compares nothing
    assert figures or not any(".plot(" in "".join(cell["source"]) for cell in cells)
    assert all("image/png" in figure for figure in figures)
    outputs = json.dumps([cell["outputs"] for cell in cells])
    if re.search(r"wb\.(bench|sweep|compare_\w+)\(", text):
        assert re.search(r"(Measured|Recorded) on NVIDIA", outputs), "run `make notebooks` on a GPU"
    assert "no recorded result" not in outputs
    assert "Left out" not in text


def test_a_failing_notebook_costs_neither_the_others_nor_the_recordings(tmp_path, monkeypatch):
    recorded = tmp_path / "recorded"
    recorded.mkdir()
    (recorded / "old.json").touch()
    monkeypatch.setattr(refresh_notebooks, "NOTEBOOKS", tmp_path)
    monkeypatch.setattr(refresh_notebooks, "RECORDED", recorded)
    monkeypatch.setattr("scripts._measuring.require_gpu", lambda: None)
    writes = "import os\nopen('stray', 'w')\nopen(os.environ['WORKBENCH_RECORD'] + '/new.json', 'w')\nprint('ran')"
    for name, source in (("1", "1 / 0"), ("2", writes)):
        nbformat.write(new_notebook(cells=[new_code_cell(source)]), tmp_path / f"{name}.ipynb")

    with mock.patch.dict(os.environ):
        with pytest.raises(typer.Exit):
            refresh_notebooks.execute()
        assert nbformat.read(tmp_path / "2.ipynb", 4).cells[0].outputs[0].text == "ran\n"
        assert sorted(os.listdir(recorded)) == ["new.json", "old.json"]
        (tmp_path / "1.ipynb").unlink()
        refresh_notebooks.execute()
    assert os.listdir(recorded) == ["new.json"]
    assert not (tmp_path / "stray").exists()


def changed_first_notebook():
    """Its cells up to the first check, each fault as one more cell. They share a kernel, which imports torch once."""
    cells = [cell for cell in nbformat.read(NOTEBOOKS[0], 4).cells if cell.cell_type == "code"]

    def changed(old, new):
        (cell,) = [cell for cell in cells if old in cell.source]
        return nbformat.from_dict(cell | {"source": cell.source.replace(old, new)})

    check = changed("wb.check(tiled)", "wb.check(tiled)")
    return [
        *cells[: cells.index(check) + 1],
        changed("[[1.0, 0, 2,", "[[9.0, 0, 2,"),
        changed("wb.check(tiled)", "wb.check(tiled.op['torch eager'])"),
        changed("tl.static_range(SLOTS)", "tl.static_range(SLOTS - 1)"),
        nbformat.from_dict(check | {"source": "wb.check(tiled)  # of a broken kernel"}),
        new_code_cell("%%cuda\n__global__ void right(float* x) { *x = 1; }"),
        new_code_cell("%%cuda\n__global__ void wrong(float* x) {\n  *x = missing;\n}"),
        new_code_cell("%%cuda --fsat-math\n__global__ void right(float* x) { *x = 1; }"),
    ]


def saved(source, *data):
    return new_code_cell(source, execution_count=1, outputs=[new_output("display_data", item) for item in data])


def shown(saved_data, fresh_data):
    return saved(f"display({fresh_data!r}, raw=True)", saved_data)


def small_notebooks():
    widget = "application/vnd.jupyter.widget-view+json"
    titles = [f"{kind} of op" for kind in ("Trace", "Assembly", "Tuner", "Graphs")]
    return {
        # Saved as if they had printed nothing, which is all that a failed magic does as far as nbval can see.
        "misspelt": [saved("%%cdua\nassert False")],
        "bad_option": [saved("%timeit -Z 1")],
        "timed": [saved("%%time\n1 / 0"), saved("%%timeit\n[][0]"), saved("%time {}['key']")],
        "writes": [saved("open('stray', 'w').close()")],
        "results": [
            *(shown({"text/plain": f"{title}\nold"}, {"text/plain": f"{title}\nnew"}) for title in titles),
            shown({widget: {"model_id": "old"}}, {widget: {"model_id": "new"}}),
            new_code_cell("%cdua", metadata={"tags": ["raises-exception"]}),
            shown({"text/plain": "Trace of op"}, {"text/plain": "Trace of another"}),
            shown({"text/markdown": "the old source"}, {"text/markdown": "the new source"}),
        ],
    }


# Every cell that must fail: its notebook, a part of its source, and what pytest says. All the others must pass.
FAULTS = [
    ("changed", "[[9.0, 0, 2,", "Cell outputs differ"),
    ("changed", "torch eager", "Cell outputs differ"),
    ("changed", "of a broken kernel", "tiled is wrong"),
    ("changed", "*x = missing", "cell.cu(3): error"),
    ("changed", "--fsat-math", "unrecognized option --fsat-math"),
    ("misspelt", "%%cdua", "`%%cdua` not found"),
    ("bad_option", "-Z", "option -Z not recognized"),
    ("timed", "1 / 0", "ZeroDivisionError"),
    ("timed", "[][0]", "IndexError"),
    ("timed", "{}['key']", "KeyError"),
    ("results", "Trace of another", "Cell outputs differ"),
    ("results", "the new source", "Cell outputs differ"),
]


def test_a_notebook_fails_on_each_fault_and_names_the_cell(tmp_path):
    notebooks = {"changed": changed_first_notebook()} | small_notebooks()
    for name, cells in notebooks.items():
        numbered = [nbformat.from_dict(cell | {"id": f"cell-{number}"}) for number, cell in enumerate(cells)]
        nbformat.write(new_notebook(cells=numbered), tmp_path / f"{name}.ipynb")
    shutil.copy(ROOT / "notebooks" / "conftest.py", tmp_path)
    done = python("-m", "pytest", "--nbval", "--color=no", "--junitxml=report.xml", check=False, cwd=tmp_path)
    assert done.returncode == 1, done.stdout

    cases = ElementTree.parse(tmp_path / "report.xml").findall(".//testcase")
    assert len(cases) == sum(map(len, notebooks.values()))
    failures = {(case.get("classname"), case.get("name")): case[0].text for case in cases if len(case)}
    for name, source, said in FAULTS:
        (number,) = [number for number, cell in enumerate(notebooks[name]) if source in cell.source]
        assert said in failures.pop((f"{name}.ipynb", f"Cell {number}"))
        assert f"{name}.ipynb::Cell {number}" in done.stdout
    assert failures == {}
    assert not (tmp_path / "stray").exists()
