import importlib
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import serving_kernels as sk
import workbench as wb
from serving_kernels.runtime.dispatch import plans
from tests.support import ROOT, ROW_SUM, python, run_cell
from workbench.declaring import exact_fingerprint, fingerprint, loaded_code, make_inputs, source_of, timed_source


def test_the_source_hash_follows_code_and_ignores_comments():
    def hashed(source):
        return source_of(run_cell(source)["tiled"])

    with_constant = "K = tl.constexpr({})\n@triton.jit\ndef add(first, second):\n    return first + K * second\n"
    changed = [
        ROW_SUM,
        ROW_SUM.replace("first + second", "second + first"),
        ROW_SUM.replace("columns < hidden", "hidden > columns"),
        ROW_SUM.replace("len(x)", "x.shape[0]"),
        ROW_SUM + with_constant.format(1),
        ROW_SUM + with_constant.format(2),
    ]
    assert len(set(map(hashed, changed))) == len(changed)
    assert hashed(ROW_SUM) == hashed(
        "\n\n" + ROW_SUM.replace("    inside =", "    # the last block is ragged\n    inside =")
    )


def test_the_source_hash_is_the_same_in_another_process():
    script = """
import workbench as wb
from workbench.declaring import exact_fingerprint, source_of, specification_of
for op in wb.ops.values():
    print([(source_of(impl), exact_fingerprint(impl.function, *specification_of(op))) for impl in op])
"""
    assert len({python("-c", script, env=os.environ | {"PYTHONHASHSEED": seed}).stdout for seed in "12"}) == 1


def test_recordings_of_the_built_in_ops_count_wherever_the_package_lies(tmp_path):
    for package in ("workbench", "kernels/serving_kernels"):
        shutil.copytree(ROOT / package, tmp_path / Path(package).name)
    script = """
import workbench as wb
from workbench.declaring import timed_source
print(wb.__file__, *(timed_source(impl) for op in wb.ops.values() for impl in op if not impl.is_peer), sep="\\n")
"""
    place, *hashes = python("-c", script, cwd=tmp_path).stdout.splitlines()
    assert Path(place).is_relative_to(tmp_path)
    assert hashes == [timed_source(impl) for op in wb.ops.values() for impl in op if not impl.is_peer]


@pytest.mark.parametrize(
    "template",
    [
        "def launch(): return Path(__file__).with_name('{}')",
        "DATA = Path(__file__).parent / 'data' / '{}'\ndef launch(): return DATA",
        "DATA = str(Path(__file__).with_name('{}'))\ndef launch(): return DATA",
    ],
)
def test_only_the_exact_hash_depends_on_where_a_module_and_its_data_lie(template, tmp_path):
    def launch(folder, data):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mine.py").write_text(f"from pathlib import Path\n{template.format(data)}\n")
        return runpy.run_path(str(tmp_path / folder / "mine.py"))["launch"]

    here, moved, other = launch("here", "a.npz"), launch("moved", "a.npz"), launch("other", "b.npz")
    assert fingerprint(here) == fingerprint(moved) != fingerprint(other)
    assert exact_fingerprint(here) != exact_fingerprint(moved)


@pytest.mark.parametrize(
    "template",
    [
        "@(lambda marked: lambda f: marked)(lambda: {})\ndef launch(): pass",
        "first, launch = lambda: 5, lambda: {}",
        "class Sizes:\n    BLOCK = {}\ndef launch(): return Sizes.BLOCK",
        "class Sizes:\n    @staticmethod\n    def block(): return {}\ndef launch(): return Sizes.block()",
        "import torch\ntable = torch.tensor([{}])\ndef launch(): return table",
    ],
)
def test_the_source_hash_reaches_lambdas_classes_and_tensors(template):
    first, second, again = (fingerprint(run_cell(template.format(n))["launch"]) for n in (1, 2, 1))
    assert first == again != second


def test_the_source_hash_ignores_a_lambdas_neighbours_and_a_launchers_workspace():
    assert len({fingerprint(run_cell(f"{before}launch = lambda: 1")["launch"]) for before in ("", "x = 5; ")}) == 1
    launch = run_cell("kept = {}\ndef launch(n):\n    kept[n] = [0] * n")["launch"]
    before = fingerprint(launch)
    launch(3)
    assert fingerprint(launch) == before


def test_calling_an_op_changes_no_hash_and_upsets_no_worker():
    def hashes():
        autos = [op["auto"].function for op in wb.ops.values()]
        return [digest(root) for root in [*autos, sk.topk_route] for digest in (fingerprint, exact_fingerprint)]

    plans.clear()
    before = hashes()
    for op in wb.ops.values():
        op["auto"].function(**make_inputs(op, op.checks[1]))
    assert plans
    assert hashes() == before
    assert wb.check(wb.ops["topk_route"]["auto"], tokens=3, thorough=False, isolate=True).passed


def test_a_librarys_decorator_does_not_hide_the_function():
    launches = [run_cell(f"import torch\n@torch.no_grad()\ndef launch(): return {n}")["launch"] for n in (1, 2)]
    assert len(set(map(fingerprint, launches))) == 2
    assert len({loaded_code(launch)["__main__", "launch"] for launch in launches}) == 2


@pytest.fixture
def helpers(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "my_helpers.py").write_text("FACTOR = 2\ndef scale(x):\n    return x * FACTOR\n")
    yield importlib.import_module("my_helpers")
    del sys.modules["my_helpers"]


DOUBLE = """
import torch, workbench as wb
{}
@wb.op(inputs=lambda: dict(x=torch.randn(4)))
def double(x): return x + x
@double.impl
def scaled(x):
    {}
    return my_helpers.scale(x)
"""


def test_the_source_hash_does_not_depend_on_where_a_helper_lies(helpers):
    launch = run_cell("import my_helpers\ndef launch(): return my_helpers.__file__")["launch"]
    before = fingerprint(launch)
    helpers.__file__ = "/elsewhere/my_helpers.py"
    assert fingerprint(launch) == before


def test_a_worker_runs_a_helper_as_it_is_in_memory(helpers):
    scaled = run_cell(DOUBLE.format("import my_helpers", ""))["scaled"]
    assert wb.check(scaled, isolate=True).passed
    helpers.FACTOR = 3
    with pytest.raises(wb.Mismatch):
        wb.check(scaled, isolate=True)


def test_a_helper_that_a_launcher_imports_is_hashed_and_must_match_its_file(helpers):
    scaled = run_cell(DOUBLE.format("", "import my_helpers"))["scaled"]
    before = source_of(scaled)
    Path(helpers.__file__).write_text("FACTOR = 2\ndef scale(x):\n    return FACTOR * x + 0\n")
    with pytest.raises(ValueError, match="reload my_helpers"):
        wb.check(scaled, isolate=True)
    importlib.reload(helpers)
    assert source_of(scaled) != before
    assert wb.check(scaled, isolate=True).passed


def test_a_file_that_is_edited_is_read_again_even_if_the_bytecode_stays_the_same(helpers):
    before = fingerprint(helpers.scale)
    path = Path(helpers.__file__)
    path.write_text(path.read_text().replace("def scale(x)", "def scale(x: float)"))
    assert fingerprint(importlib.reload(helpers).scale) != before


def test_hashing_does_not_replace_a_function_with_the_submodule_of_its_name(tmp_path, monkeypatch):
    (tmp_path / "shadowing").mkdir()
    (tmp_path / "shadowing" / "__init__.py").write_text("def size():\n    return 4\n")
    (tmp_path / "shadowing" / "size.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    launcher = run_cell("def launcher():\n    from shadowing import size\n    return size()")["launcher"]
    fingerprint(launcher)
    assert launcher() == 4
