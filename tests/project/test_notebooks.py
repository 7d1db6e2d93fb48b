import json
import shutil

import pytest

from tests.support import ROOT, python

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_saved_from_a_gpu_small_and_with_pictures(path):
    text = path.read_text()
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    figures = [o["data"] for c in cells for o in c["outputs"] if "application/vnd.plotly.v1+json" in o.get("data", {})]
    assert len(text.encode()) < 500_000
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))  # or nbval compares nothing
    assert figures
    assert all("image/png" in figure for figure in figures)
    assert "Measured on NVIDIA" in text
    assert "Left out" not in text


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        pytest.param("tl.static_range(SLOTS)", "tl.static_range(SLOTS - 1)", "tiled is wrong", id="a broken kernel"),
        pytest.param("[[1.0, 0, 2,", "[[9.0, 0, 2,", "Cell outputs differ", id="a changed example"),
        pytest.param(
            "wb.check(tiled)", "wb.check(tiled.op['torch eager'])", "Cell outputs differ", id="another verdict"
        ),
    ],
)
def test_a_notebook_fails_on(tmp_path, old, new, said):
    text = NOTEBOOKS[0].read_text()
    assert text.count(old) == 1
    (tmp_path / "changed.ipynb").write_text(text.replace(old, new))
    shutil.copy(ROOT / "notebooks" / "conftest.py", tmp_path)
    done = python("-m", "pytest", "--nbval", "-x", tmp_path, check=False, cwd=tmp_path)
    assert done.returncode == 1
    assert said in done.stdout
