import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.support import ROOT, python
from tests.workbench.timing.test_bench import made_up
from tests.workbench.timing.test_chain import chained
from workbench.declaring import make_inputs
from workbench.isolation import Revision, Worker, discard_idle_worker
from workbench.timing._revisions import RevisedLauncher


def test_the_table_has_before_after_ratio_interval_and_verdict():
    old, new = made_up({"tiled": (4, 10), "peer": (1, 1)}), made_up({"tiled": (2, 11), "peer": (1, 1)})
    assert new.compare(old).to_markdown().split("\n\n")[1:3] == [
        "After the change it is 1.35x as fast, over 2 timings: 1 faster, 1 slower.",
        "| tokens | implementation | before us | after us | ratio | 95% interval | verdict |\n"
        "| ---: | --- | ---: | ---: | ---: | --- | --- |\n"
        "| 1 | tiled | 4.00 | 2.00 | 2.00x | 2.00 to 2.00 | faster |\n"
        "| 3 | tiled | 10.00 | 11.00 | 0.91x | 0.91 to 0.91 | slower |",
    ]
    assert new.compare(old).frame[["tokens", "before_us", "after_us"]].values.tolist() == [[1, 4, 2], [3, 10, 11]]


def test_a_faster_machine_is_not_a_faster_kernel():
    old, new = made_up({"tiled": (2.2, 22), "peer": (1.1, 1.1)}), made_up({"tiled": (2, 10), "peer": (1, 1)})
    assert new.compare(old).frame.verdict.tolist() == ["unresolved", "faster"]
    old, new = made_up({"tiled": (2.2, 22)}), made_up({"tiled": (2, 10)})
    old = dataclasses.replace(old, floors=dataclasses.replace(old.floors, launch_us=0.56))
    assert new.compare(old).frame.verdict.tolist() == ["unresolved", "faster"]


def test_a_time_in_a_chain_is_compared_only_with_one_in_the_same_chain():
    new, old = chained({"tiled": (2, 10)}, {"tiled": (4, 20)}), chained({"tiled": (2, 10)}, {"tiled": (8, 40)})
    assert new.compare(old).speedup == pytest.approx(2)
    for other in (made_up({"tiled": (2, 10)}), dataclasses.replace(old, producer="another")):
        assert (new.compare(other).speedup, new.regressions(other)) == (1, [])
        assert "both sides are timed back to back" in repr(new.compare(other))
    with pytest.raises(TypeError, match=r"wb.load\(path\)\[0\]"):
        new.compare([old])


def test_names_cannot_break_the_table():
    bench = made_up({"tiled": (2, 10)}, op="a|b *c* _d_ e_f")
    assert bench.compare(bench).to_markdown().startswith(r"**Comparison of a\|b \*c\* \_d\_ e_f**")


DECLARATION = """
import torch
import workbench as wb

@wb.op(inputs=lambda: dict(x=torch.randn(64, 1024)))
def negate(x):
    return -x

@negate.impl
def mine(x):
    from my_package import steps
    return steps.run(x)
"""
RIGHT = "def run(x): return -x"
THROUGH_TORCH_OPS = """
import torch
library = torch.library.Library("my_package", "DEF")
library.define("run(Tensor x) -> Tensor")
library.impl("run", torch.neg, "CompositeExplicitAutograd")
run = torch.ops.my_package.run
"""


@pytest.fixture
def commit(tmp_path, monkeypatch):
    """Commits a version of the package, in a repository that also has the op's declaration."""
    (repository := tmp_path / "repository").mkdir()
    (repository / "my_package").mkdir()
    (repository / "my_package/__init__.py").touch()
    (repository / "my_ops.py").write_text(DECLARATION)
    monkeypatch.chdir(repository)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def commit(source):
        (repository / "my_package/steps.py").write_text(source)
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test commit -qm test"):
            subprocess.run(["git", *command.split()], check=True)

    return commit


class _Launchers:
    """Revisions may be imported only in a worker."""

    def __init__(self, repository, names, folder, *where):
        revisions = [Revision(repository, name, folder / str(i), repository) for i, name in enumerate(names)]
        self.launchers = [RevisedLauncher(revision, *where) for revision in revisions]

    def run(self, order, inputs):
        results = [self.launchers[index](**inputs) for index in order]
        kinds = [type(result) for result in results]
        return (
            [result[1] if isinstance(result, tuple) else result for result in results],
            len(set(kinds)),
            sys.modules["workbench"] is wb,
        )


def run_revisions(launchers, order, **inputs):
    try:
        with Worker(launchers) as worker:
            return worker.call("run", order, inputs)
    finally:
        discard_idle_worker()


def test_each_revision_runs_its_own_code_even_what_it_imports_late(commit, tmp_path):
    commit("def run(x): return x + 1")
    commit("def run(x): return x + 2")
    Path("my_package/steps.py").write_text("def run(x): return x + 30")
    launchers = _Launchers(Path.cwd(), ["HEAD~1", "HEAD", None], tmp_path, Path("my_ops.py"), "negate", "mine")
    results, _, _ = run_revisions(launchers, [0, 1, 2, 1, 0, 2], x=torch.zeros(1))
    assert torch.cat(results).tolist() == [1, 2, 30, 2, 1, 30]


def test_a_launcher_that_goes_through_torch_ops_is_refused(commit, tmp_path):
    commit(THROUGH_TORCH_OPS)
    launchers = _Launchers(Path.cwd(), ["HEAD"], tmp_path, Path("my_ops.py"), "negate", "mine")
    with pytest.raises(ValueError, match=r"calls torch.ops.my_package.run.* both revisions would run the same code"):
        run_revisions(launchers, [0], x=torch.zeros(1))


def test_a_built_in_op_loads_from_a_revision_of_this_checkout(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    inputs = make_inputs(op := wb.ops["topk_route"], {"tokens": 2, "post": "map+mask"})
    launchers = _Launchers(ROOT, ["HEAD", None], tmp_path, None, "topk_route", "auto")
    ids, routing_classes, is_restored = run_revisions(launchers, [0, 1, 0], **inputs)
    assert all(torch.equal(each, op(**inputs).ids) for each in ids)
    assert (routing_classes, is_restored) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such-branch"], "has no revision 'no-such-branch'"),
        pytest.param(["HEAD"], "need a GPU", marks=pytest.mark.no_gpu),
    ],
)
def test_the_command_names_what_is_wrong(commit, arguments, message):
    commit(RIGHT)
    done = python("-m", "workbench", "compare", "negate", *arguments, "--file", "my_ops.py", check=False)
    assert (done.returncode, message in done.stderr) == (2, True)


@pytest.mark.gpu
def test_the_command_times_two_revisions(commit):
    commit(RIGHT + " + 1")
    commit(RIGHT)
    table = python("-m", "workbench", "compare", "negate", "HEAD~1", "--file", "my_ops.py").stdout
    assert "| implementation | before us | after us | ratio | 95% interval | verdict |\n| --- |" in table
    assert "mine before is timed, but wrong" in table
    assert "after is the working tree" in table
