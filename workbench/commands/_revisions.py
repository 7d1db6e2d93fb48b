"""`wb.compare_revisions`: time an op as two git revisions have it."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from serving_kernels.runtime import NoGpuError
from serving_kernels.tooling import arguments as argument

from ..declaring import DECLARATION, Impl, Op, op_folder_of, resolve
from ..isolation import Revision, gpu_lock, repository_of
from ..model_shapes import cases_of
from ..timing import ROUNDS, Comparison, compare_launchers
from ..views import progress_bar
from ._bench import chosen_method
from ._tensors import Tensors, with_tensors


def compare_revisions(
    *targets: Op | Impl,
    before: str,
    after: str | None = None,
    file: str | os.PathLike[str] | None = None,
    cache: str | None = None,
    chain: bool | None = None,
    rounds: int = ROUNDS,
    tensors: Tensors = None,
    **case: Any,
) -> Comparison:
    """Check and time two git revisions of the targets, taking turns in one run. Needs a GPU.

    The cases, the reference and the producer are those of the targets as they are loaded now. Each revision brings its
    own kernels, launchers and tuned tables. Other keywords are as in `bench`.

    before, after: git revisions, such as "main" or "HEAD~1". By default `after` is the working tree.
    file: the Python file or the op's folder that declares the op. It is not needed for a built-in op in a checkout.
    """
    declared = resolve(targets)[0].op
    impls = resolve(with_tensors(targets, tensors, case))
    cache, chain = chosen_method(impls[0].op, cache, chain, case)
    cases = cases_of(impls[0].op, [], case)
    argument.integer("rounds", rounds, 5)
    path, beside = _declaration(declared, file)
    repository = repository_of(path)
    with tempfile.TemporaryDirectory() as folder:
        sides = [Revision(repository, name, Path(folder) / str(i), beside) for i, name in enumerate((before, after))]
        if not torch.cuda.is_available():
            raise NoGpuError("comparing two revisions takes fresh timings, which need a GPU")
        relative = None if file is None else path.relative_to(repository)
        with gpu_lock(), progress_bar(f"timing {declared.name}") as progress:
            return compare_launchers(impls, sides, relative, cases, cache, chain, rounds, progress)


def _declaration(op: Op, file: str | os.PathLike[str] | None) -> tuple[Path, Path]:
    """The file that declares the op, and the folder that it is imported from."""
    if file is None:
        if not str(getattr(op.inputs, "__module__", "")).startswith("workbench.builtin_ops."):
            raise ValueError(f"{op.name} is not a built-in op, so name the file that declares it with file=")
        return (this := Path(__file__).resolve()).parents[1] / "__init__.py", this.parents[2]
    path = Path(file).expanduser().resolve(strict=True)
    return (folder / DECLARATION, folder.parent) if (folder := op_folder_of(path)) else (path, path.parent)
