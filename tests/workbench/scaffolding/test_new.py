import functools
import importlib
import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch

import serving_kernels as sk
import workbench as wb
from tests.support import DEVICE, ROOT, python, run_cell
from workbench.declaring import _op_folders, make_inputs

LONGEST = "an_op_whose_name_is_32_long_okay"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_op_folders, "_loaded", {})
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The current folder as a checkout, whose packages extend the real ones."""
    for folder, package in (
        ("kernels/serving_kernels", "serving_kernels"),
        ("workbench/builtin_ops", "workbench.builtin_ops"),
    ):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "__init__.py").touch()
        monkeypatch.setattr(sys.modules[package], "__path__", [str(tmp_path / folder), *sys.modules[package].__path__])
    for name in [name for name in sys.modules if name.startswith("serving_kernels.contrib")][:1]:
        monkeypatch.setattr(sys.modules[name], "__path__", [str(tmp_path / "kernels/serving_kernels/contrib")])
    (tmp_path / "pyproject.toml").write_text((ROOT / "pyproject.toml").read_text())


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def run_tests(tests):
    names = [name for name in tests if name.startswith("test_")]
    assert len(names) == 3
    for name in names:
        tests[name]()


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def test_the_next_steps_install_the_test_tools_that_are_missing(workbench, monkeypatch):
    monkeypatch.setitem(sys.modules, "nbval", None)
    assert "Next\n  pip install nbval\n  workbench check mine\n" in workbench("new", "mine")[1]


def test_a_new_op_passes_its_check_its_test_and_its_notebook(workbench, monkeypatch, tmp_path):
    code, said = workbench("new", "mine", "--dir", "my ops")
    assert (code, "cd 'my ops'\n  workbench check mine\n" in said) == (0, True)
    assert sorted(said.split("\nNext")[0].split("\n  ")[1:]) == sorted(map(str, Path("my ops/mine").iterdir()))
    assert workbench("check", "mine")[0] == 2
    for place, args in [
        ("", ["--file", "my ops/mine"]),
        ("", ["--file", "my ops/mine/workbench_op.py"]),
        ("my ops", ["mine"]),
        ("my ops/mine", ["mine"]),
    ]:
        monkeypatch.chdir(tmp_path / place)
        code, said = workbench("check", *args, "-c", "tokens=0")
        assert (code, said.splitlines()[0]) == (0, "Check of mine (auto, triton): no mismatch")
    run_tests(vars(importlib.import_module("mine.test_mine")))

    cells = ["".join(c["source"]) for c in json.loads(Path("mine.ipynb").read_text())["cells"] if "outputs" in c]
    edit("workbench_op.py", "tokens=[1, 256, 8192]", "tokens=1, hidden=64")  # a shorter sweep
    edit("workbench_op.py", "BLOCK=[512, 1024, 4096]", "BLOCK=[512]")
    assert run_cell("\n".join(cells))["sweep"].trials
    edit("triton_impl.py", "values * factor", "values + factor")
    with pytest.raises(wb.Mismatch):
        run_cell("\n".join(cells))


def test_in_a_checkout_it_follows_the_layout(workbench, checkout, monkeypatch):
    monkeypatch.chdir("workbench")
    code, said = workbench("new", "ours")
    assert (code, "../workbench/builtin_ops/ours.py" in said, "pip install --editable ." in said) == (0, True, True)
    monkeypatch.chdir("..")
    importlib.invalidate_caches()
    assert "ours" in list(wb.ops)
    # A worker process would import the real packages, which this checkout extends only here.
    monkeypatch.setattr(wb, "check", functools.partial(wb.check, isolate=False))
    run_tests(run_cell(Path("tests/serving_kernels/contrib/test_ours.py").read_text()))
    assert Path("notebooks/contrib/ours.ipynb").is_file()
    assert workbench("new", "second")[0] == 0
    assert "already a built-in op" in workbench("new", "ours")[1]
    assert workbench("new", "apart", "--dir", "scratch")[0] == 0
    assert Path("scratch/apart/workbench_op.py").is_file()


@pytest.mark.skipif(not importlib.util.find_spec("ruff"), reason="needs ruff")
@pytest.mark.parametrize("in_checkout", [False, True])
def test_ruff_has_nothing_to_say(workbench, request, in_checkout):
    if in_checkout:
        request.getfixturevalue("checkout")
    assert [workbench("new", name)[0] for name in ("z", LONGEST)] == [0, 0]
    python("-m", "ruff", "check", "--no-cache", ".")
    python("-m", "ruff", "format", "--no-cache", "--check", ".")


def test_the_function_uses_its_tuned_table(workbench, tables):
    workbench("new", "mine")
    op, arch = wb.ops["mine"], f"sm_{sk.runtime.capability(DEVICE) or 90}"
    inputs = make_inputs(op, {"tokens": 2, "hidden": 64})

    def code_of(function, **config):
        with sk.runtime.compile_only(arch) as compiled:
            function(**inputs, **config)
        return compiled

    function = importlib.import_module("mine").mine
    untuned = code_of(function)
    assert untuned == code_of(op["triton"].function)
    narrow = {"tokens": 2, "hidden": 64, "BLOCK": 64, "num_warps": 2}
    wb.sweep(op, **narrow, thorough=False, timer=lambda run, config: config["BLOCK"]).export()
    assert untuned != code_of(function) == code_of(op["triton"].function, BLOCK=64, num_warps=2)


def test_an_op_is_imported_again_only_when_its_files_change(workbench):
    workbench("new", "mine")
    op, x = wb.ops["mine"], torch.ones(1, 1)
    assert wb.ops["mine"] is op
    edit("mine/reference.py", "wide * factor", "wide + factor")
    assert (op(x, 3.0).item(), wb.ops["mine"](x, 3.0).item()) == (3, 4)
    edit("mine/reference.py", "wide + factor", "wide +")
    for _ in range(2):
        with pytest.raises(SyntaxError):
            wb.ops["mine"]


def test_finding_imports_no_other_file(workbench):
    before, path = list(wb.ops), list(sys.path)
    workbench("new", "mine")
    Path("loose").mkdir()
    for name in ("mine.py", "loose.py", "loose/__init__.py", "workbench_op.py", "mine/notes.py"):
        Path(name).write_text("raise SystemExit('imported')")
    assert workbench("check", "mine", "-c", "tokens=0")[0] == 0
    assert "there is no op 'loose'" in workbench("check", "loose")[1]
    assert "loose has no workbench_op.py" in workbench("check", "--file", "loose")[1]
    assert (list(wb.ops), sys.path, "mine" in wb.ops, "loose" in wb.ops) == (before, path, True, False)


def test_a_renamed_folder_is_refused(workbench):
    workbench("new", "mine")
    Path("mine").rename("json")
    assert "would hide the module json" in workbench("check", "json")[1]
    Path("json").rename("other")
    assert "declares no op with its folder's name, other" in workbench("check", "other")[1]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        *((name, "starting with a letter") for name in ("my-op", "2x", "_x", "", "../x", "x\n", "é", LONGEST + "x")),
        ("lambda", "a Python keyword"),
        ("sum_reduce", "already a built-in op"),
        ("torch", "would hide the module"),
        ("colorsys", "would hide the module"),
        ("inputs", "uses for something else"),
        ("reference", "uses for something else"),
        ("taken", "taken exists already"),
    ],
)
def test_a_refusal_leaves_nothing_behind(workbench, name, said):
    Path("taken").mkdir()
    before = contents()
    code, output = workbench("new", name, *([] if name == "taken" else ["--dir", "a/b"]))
    assert (code, said in output, contents()) == (2, True, before)


@pytest.mark.parametrize("obstacle", ["notebooks", "tests/serving_kernels/contrib/test_ours.py"])
def test_a_file_in_the_way_is_kept_and_the_rest_taken_back(workbench, checkout, obstacle):
    Path(obstacle).parent.mkdir(parents=True, exist_ok=True)
    Path(obstacle).write_text("mine")
    before = contents()
    code, said = workbench("new", "ours")
    assert (code, obstacle in said, contents()) == (2, True, before)
