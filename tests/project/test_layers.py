"""What `make lint` cannot see of the layout, and that its rule for private names can fail."""

import importlib
import pkgutil

import pytest

import serving_kernels
import workbench
from scripts.import_contracts import violations


@pytest.mark.parametrize("root", [workbench, serving_kernels], ids=lambda root: root.__name__)
def test_no_name_hides_a_subpackage(root):
    packages = [found.name for found in pkgutil.walk_packages(root.__path__, f"{root.__name__}.") if found.ispkg]
    assert len(packages) > 10
    for name in packages:
        parent, _, own = name.rpartition(".")
        assert getattr(importlib.import_module(parent), own) is importlib.import_module(name)


@pytest.mark.parametrize(
    ("line", "is_allowed"),
    [
        ("from ._sweep import _Run", False),
        ("from ._sweep import run_sweep", True),
        ("from . import _sweep", True),
        ("from ..checking import Mismatch", True),
        ("from ..checking import _check", False),
        ("from ..checking._check import run_check", False),
        ("import serving_kernels.runtime.cuda._nvrtc", False),
        ("version = torch.__version__", True),
        ("torch.cuda._sleep(1)", False),
        ("from torch.utils._pytree import tree_map", False),
        ("from torch import _dynamo", False),
    ],
)
def test_the_rule_for_private_names(line, is_allowed, tmp_path):
    (tmp_path / "module.py").write_text(line)
    assert (not list(violations(tmp_path / "module.py", "workbench.tuning"))) == is_allowed
