"""Import the code of a git revision beside the code that is loaded, so that both can run in one process."""

import contextlib
import gc
import pkgutil
import re
import shutil
import subprocess
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from serving_kernels.tooling import remove_library

from ..declaring import is_installed


def _git(folder: Path, *arguments: str, otherwise: str) -> str:
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ValueError(f"{otherwise} ({done.stderr.strip()})")
    return done.stdout.strip()


def repository_of(path: Path) -> Path:
    _git(path.parent, "ls-files", "--error-unmatch", "--", path.name, otherwise=f"{path} is not tracked by git")
    return Path(_git(path.parent, "rev-parse", "--show-toplevel", otherwise=f"{path} is not in a work tree"))


class Revision:
    """A revision's files, and the modules that were imported from them. `name` None is the working tree.

    `torch.ops` is shared by the whole process, so a revision takes the namespaces that it defines away from all other
    code. It must therefore be imported only in a worker that is then discarded.
    """

    def __init__(self, repository: Path, name: str | None, folder: Path, beside: Path) -> None:
        """`folder` is for the files. Imports also search the folder that is `beside` in the repository."""
        self.tree, self.title = repository, "the working tree"
        if name is not None:
            arguments = "rev-parse", "--short", "--verify", "--end-of-options", f"{name}^{{commit}}"
            commit = _git(repository, *arguments, otherwise=f"{repository} has no revision {name!r}")
            self.tree, self.title = folder, commit if name.startswith(commit) else f"{name} ({commit})"
            archive = folder.with_suffix(".tar")
            _git(repository, "archive", f"--output={archive}", commit, otherwise=f"cannot check out {name}")
            shutil.unpack_archive(archive, folder)
        searched = [beside, *(Path(entry).resolve() for entry in sys.path), repository, repository / "src"]
        inside = [path.relative_to(repository) for path in searched if path.is_relative_to(repository)]
        own = [path for path in dict.fromkeys(inside) if not (repository / path).is_relative_to(sys.prefix)]
        self._roots = [str(self.tree / path) for path in own if (self.tree / path).is_dir()]
        # With the working tree's names too, a module that the revision lacks is not taken from those already loaded.
        self.packages = _importable([*self._roots, *(str(repository / path) for path in own)])
        self._repository = repository
        self.modules: dict[str, ModuleType] = {}
        self.namespaces: set[str] = set()

    def _take_modules(self) -> dict[str, ModuleType]:
        prefixes = tuple(self.packages)
        names = [name for name in sys.modules if name.startswith(prefixes)]
        return {name: sys.modules.pop(name) for name in names if name.partition(".")[0] in self.packages}

    @contextlib.contextmanager
    def imported(self) -> Iterator[None]:
        """Inside the block, imports find this revision's modules."""
        hidden, path, known = self._take_modules(), list(sys.path), len(self.modules)
        sys.modules.update(self.modules)
        sys.path[:0] = self._roots
        try:
            with mock.patch.object(torch.library.Library, "__init__", self._library_init()):
                yield
        finally:
            sys.path[:] = path
            self.modules = self._take_modules()
            sys.modules.update(hidden)
        if len(self.modules) != known:
            self._require_own_files()

    def _require_own_files(self) -> None:
        for name, module in self.modules.items():
            file = Path(vars(module).get("__file__") or self.tree)
            if file.is_relative_to(self._repository) and not any(
                map(file.is_relative_to, (self.tree, Path(sys.prefix)))
            ):
                raise ImportError(f"{self.title} has no {name}, which would be taken from the working tree")

    def _library_init(self) -> Any:
        original = torch.library.Library.__init__

        def init(library: Any, ns: str, *args: Any, **kwargs: Any) -> None:
            if ns not in self.namespaces and ns != "aten" and self._is_calling():
                self.namespaces.add(ns)
                for other in gc.get_objects():
                    if type(other) is torch.library.Library and vars(other).get("ns") == ns:
                        remove_library(other)
            original(library, ns, *args, **kwargs)

        return init

    def _is_calling(self) -> bool:
        """Whether the revision's own code is making a library, directly or through `torch.library`."""
        callers = (frame.filename for frame in reversed(traceback.extract_stack()))
        caller = next(file for file in callers if file != __file__ and not re.search(r"/torch/_?library", file))
        return caller.startswith(tuple(self._roots)) and not caller.startswith(sys.prefix)


def _importable(folders: list[str]) -> set[str]:
    regular = {module.name for module in pkgutil.iter_modules(folders)}
    subfolders = {path.name for folder in folders for path in Path(folder).glob("*/") if path.name.isidentifier()}
    return regular | {name for name in subfolders if not is_installed(name)}
