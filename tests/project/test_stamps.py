"""Shipped tables and recorded results must have been measured on the machine code that ships."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

import workbench as wb
from scripts._recordings import _sweeps, matches
from scripts.describe_launches import launches
from scripts.stamps import ADVICE, unmarked
from serving_kernels.runtime import CudaKernel
from tests.support import ROOT, ROW_SUM, python, run_cell
from workbench.declaring import label, meta_inputs, narrowed


def test_every_table_and_result_matches_its_source_or_is_marked_stale():
    assert not (names := unmarked()), f"The source of {', '.join(names)} has changed since it was measured. {ADVICE}"


@pytest.mark.parametrize("name", wb.ops)
def test_each_case_still_looks_up_the_entry_that_was_tuned_for_it(name):
    op = wb.ops[name]
    for sweep in _sweeps(op) if matches(op) else []:
        for trial in sweep.best:
            inputs = meta_inputs(op, narrowed(op.cases, op.checks, trial.case)[0])
            assert sweep.table_cases[label(trial.case)].items() <= op.table_case(**inputs).items()


def test_no_launcher_has_a_branch_that_the_proof_would_not_follow():
    """The proof runs launchers on meta tensors."""
    for path in (ROOT / "kernels").rglob("*_impl.py"):
        assert not re.search(r"\.is_(cuda|cpu|meta)\b|device\.type", path.read_text()), path


def described(source):
    tiled = run_cell(source)["tiled"]
    return launches(tiled.function, meta_inputs(tiled.op, {"tokens": 3}), {})


def test_comments_names_and_places_leave_the_launches_the_same():
    renamed = ROW_SUM.replace("kernel", "summing").replace("inside", "mask").replace("BLOCK", "TILE")
    assert described(ROW_SUM) == described("\n# a comment\n" + renamed)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("first + second", "first - second"),
        ("grid = (len(x), ", "grid = (len(x) + 1, "),
        ("x.stride(0), x.stride(1)", "x.stride(1), x.stride(0)"),
        ("[grid](x, out,", "[grid](out, x,"),
        ("x.shape[2], BLOCK)\n", "x.shape[2], BLOCK, launch_pdl=True)\n"),
        ("    grid = ", "    out.zero_()\n    grid = "),
    ],
)
def test_other_code_grids_arguments_options_and_torch_ops_all_show(old, new):
    assert described(ROW_SUM) != described(new.join(ROW_SUM.rsplit(old, 1)))


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [("total", "sum", True), ("__launch_bounds__(64)", "__launch_bounds__(128)", False), ("[64]", "[96]", False)],
)
def test_a_cuda_kernels_attributes_count_but_not_its_names(old, new, same):
    source = """__global__ void __launch_bounds__(64) total(float* x) {
        __shared__ float totals[64]; totals[threadIdx.x] = *x; __syncthreads(); x[1] = totals[3]; }"""

    def digest(text, name):
        kernel = CudaKernel(text, name)
        return launches(lambda x: kernel.launch(1, 64, x), {"x": torch.empty(2, device="meta")}, {})

    assert (digest(source, "total") == digest(source.replace(old, new), "total".replace(old, new))) == same


@pytest.mark.skipif(not shutil.which("git"), reason="compares two revisions, which needs git")
def test_a_comment_is_restamped_and_a_real_change_is_refused_until_it_is_marked(tmp_path):
    for name in ("kernels", "workbench", "scripts", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "README.md", tmp_path)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "measured"]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True)
    if "masked_argmax" in json.loads((ROOT / "workbench/stamps.json").read_text())["stale"]:
        pytest.skip("edits masked_argmax, which is marked stale")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "kernels"), *sys.path])}

    def run(*args):
        return python(*args, check=False, cwd=tmp_path, env=environment)

    kernel = tmp_path / "kernels/serving_kernels/grammar/argmax/argmax.cu"
    kernel.write_text("// A new comment.\n" + kernel.read_text().replace("other_key", "rival"))
    done = run("-m", "scripts.stamps", "restamp")
    assert (done.returncode, done.stdout.count("masked_argmax cuda: the same")) == (0, 1), done.stderr
    assert "†" not in (tmp_path / "README.md").read_text() or "†" in (ROOT / "README.md").read_text()

    kernel.write_text(kernel.read_text().replace("rival > key", "rival >= key"))
    done = run("-m", "scripts.stamps", "restamp")
    assert (done.returncode, "calls differ" in done.stdout) == (1, True)
    assert "Not restamped: masked_argmax. Run `make regenerate`" in done.stderr

    assert "masked_argmax" in run("-m", "scripts.stamps", "stale").stdout
    assert "`masked_argmax` †" in (tmp_path / "README.md").read_text()
    assert "masked_argmax" in json.loads((tmp_path / "workbench/stamps.json").read_text())["stale"]
