import re

import pytest

from scripts.write_figures import pages
from serving_kernels.runtime import tuned_choice
from tests.support import ROOT, run_cell

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


@pytest.mark.parametrize("example", [pytest.param(b, id=page.name) for page in PAGES for b in blocks(page, "python")])
def test_the_examples_run(example):
    run_cell(example)


def test_the_example_table_loads(tables):
    (tables / "sum_reduce").mkdir(parents=True)
    (tables / "sum_reduce" / "sm_90.json").write_text(*blocks(ROOT / "docs" / "formats.md", "json"))
    case = {"itemsize": 2, "top_k": 8, "hidden": 7168, "tokens": 256}
    assert tuned_choice("sum_reduce", "sm_90", case).config == {"THREADS": 128}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\(([^):#]+)[)#]", text)]
    paths = [ROOT / path for path in re.findall(r"`((?:kernels|workbench|notebooks|scripts|tests)/[\w./]*)`", text)]
    assert [path for path in links + paths if not path.exists()] == []


def test_the_figures_are_those_of_the_recorded_run():
    assert [page.name for page, content in pages().items() if page.read_text() != content] == []
