import re
import shlex

import pytest
import typer
from huggingface_hub import is_offline_mode, try_to_load_from_cache

from scripts import write_api
from scripts._markdown import filled
from scripts._paths import PERFORMANCE
from scripts.draw_headline import PICTURE, stamp
from scripts.record_measurements import SCRIPTS
from scripts.write_figures import pages
from serving_kernels.runtime import tuned_choice
from tests.support import ROOT, run_cell
from workbench.cli import app

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = [page for page in PAGES if page != write_api.PAGE]  # whose code blocks are signatures


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


@pytest.mark.parametrize("example", [pytest.param(b, id=page.name) for page in MANUAL for b in blocks(page, "python")])
def test_the_examples_run(example):
    if is_offline_mode() and "from_pretrained" in example:
        for model in re.findall(r'"([\w.-]+/[\w.-]+)"', example):
            if not try_to_load_from_cache(model, "config.json"):
                pytest.skip(f"needs {model}, and downloads are switched off")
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


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_find_them(page):
    links = re.findall(r"\]\(([^):#]*)#([^)]*)\)", page.read_text())
    assert [(file, name) for file, name in links if name not in anchors(page.parent / file if file else page)] == []


def test_the_readme_lists_every_page_and_notebook():
    listed = re.findall(r"(?m)^\| \[[^]]+\]\(([^)]+)\)", PAGES[0].read_text())
    assert {ROOT / path for path in listed} == {*PAGES[1:], *(ROOT / "notebooks").glob("*.ipynb")}


COMMANDS = [shlex.split(line, comments=True) for p in PAGES for b in blocks(p, "sh") for line in b.splitlines()]


@pytest.mark.parametrize("words", [words for words in COMMANDS if words[0] == "workbench"], ids=" ".join)
def test_the_commands_and_their_flags_exist(words):
    command = typer.main.get_command(app).commands[words[1]]
    unknown = {word for word in words if word.startswith("-")} - {flag for p in command.params for flag in p.opts}
    assert unknown <= ({"--port"} if words[1] == "lab" else set())  # which goes on to Jupyter


def test_the_make_targets_exist():
    named = {target for page in PAGES for target in re.findall(r"(?m)(?:^|`)make (\w+)", page.read_text())}
    assert {"lab", "results"} <= named <= set(re.search(r"\.PHONY:(.*)", (ROOT / "Makefile").read_text())[1].split())


def test_the_scripts_that_are_named_exist():
    named = {name for page in PAGES for name in re.findall(r"\bscripts\.(\w+)", page.read_text())}
    assert {"write_api"} <= named <= {path.stem for path in (ROOT / "scripts").glob("*.py")}


def test_each_measuring_script_has_its_own_place_on_the_page():
    before = PERFORMANCE.read_text()
    assert sorted(re.findall(r"<!-- (measure_\w+) -->", before)) == SCRIPTS
    for script in SCRIPTS:
        after = filled(PERFORMANCE, script, r"a \1 table")
        assert f"<!-- {script} -->\na \\1 table\n<!-- end of {script} -->" in after
        assert after.count("<!--") == before.count("<!--")
    with pytest.raises(ValueError, match="no place marked <!-- measure_nothing -->"):
        filled(PERFORMANCE, "measure_nothing", "")


def test_the_plot_is_that_of_the_recorded_run():
    assert PICTURE.read_text().endswith(stamp()), "run `python -m scripts.draw_headline`"


def test_the_figures_are_those_of_the_recorded_run():
    assert [page.name for page, content in pages().items() if page.read_text() != content] == []


def test_the_api_reference_is_current():
    assert write_api.PAGE.read_text() == write_api.page(), "run `python -m scripts.write_api`"


def test_every_public_name_has_a_docstring():
    objects = [each for listed in write_api.public_objects().values() for each in listed]
    members = [m for each in objects for name, m in each.all_members.items() if name[0] != "_" and m.is_function]
    assert len(objects) > 60
    assert [each.path for each in objects + members if not each.docstring] == []
