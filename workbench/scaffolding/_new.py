"""Write a working op from the templates: into a checkout's layout, or as one folder anywhere else."""

import ast
import contextlib
import importlib.util
import json
import keyword
import os
import re
import shlex
import string
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import serving_kernels

from ..declaring import DECLARATION, shadowed_module

_TEMPLATES = Path(__file__).with_name("templates")
_CONTRIB = "kernels/serving_kernels/contrib"
_MAX_NAME_LENGTH = 32  # with a longer name, the templates' lines would be too long


@dataclass(frozen=True)
class _Layout:
    """`files` maps each path to its template. `imports` fill the templates that both layouts share."""

    package: str
    files: dict[str, str]
    imports: dict[str, str]


_CHECKOUT = _Layout(
    f"{_CONTRIB}/$name",
    {
        f"{_CONTRIB}/$name/__init__.py": "checkout/public.py",
        f"{_CONTRIB}/$name/reference.py": "reference.py",
        f"{_CONTRIB}/$name/triton_impl.py": "checkout/triton_impl.py",
        "workbench/builtin_ops/$name.py": "declaration.py",
        "tests/serving_kernels/contrib/test_$name.py": "test.py",
        "notebooks/contrib/$name.ipynb": "notebook.txt",
    },
    {
        "declaration_imports": "\nfrom serving_kernels.contrib import $name as public\n"
        "from serving_kernels.contrib.$name import reference, triton_impl\n\n"
        "from ..declaring import grid, op",
        "test_imports": "\nimport workbench as wb\n"
        "from serving_kernels.contrib.$name import $name\n"
        "from workbench.builtin_ops.$name import $name as op",
    },
)
_FOLDER = _Layout(
    "$name",
    {
        "$name/__init__.py": "folder/init.py",
        "$name/public.py": "folder/public.py",
        "$name/reference.py": "reference.py",
        "$name/triton_impl.py": "folder/triton_impl.py",
        f"$name/{DECLARATION}": "declaration.py",
        "$name/test_$name.py": "test.py",
        "$name/$name.ipynb": "notebook.txt",
    },
    {
        "declaration_imports": "from workbench import grid, op\n\nfrom . import public, reference, triton_impl",
        "test_imports": "import workbench as wb\n\nfrom . import $name\nfrom .workbench_op import $name as op",
    },
)


@dataclass(frozen=True)
class Plan:
    """The files to write for a new op. `files` holds the text for each path below `root`."""

    name: str
    root: Path
    files: dict[Path, str]
    in_checkout: bool


def plan_for(name: str, folder: Path | None, taken: Collection[str]) -> Plan:
    """Check the name and render the files. `taken` holds the names of the built-in ops.

    Without `folder`, the files go to the root of the checkout that we are in, or else to the current folder.
    """
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or len(name) > _MAX_NAME_LENGTH:
        needed = f"up to {_MAX_NAME_LENGTH} letters, digits and underscores, starting with a letter"
        raise ValueError(f"NAME is {name!r} but must be {needed}, such as rms_norm")
    if keyword.iskeyword(name):
        raise ValueError(f"NAME is {name!r}, which is a Python keyword")
    if name in taken:
        raise ValueError(f"NAME is {name!r}, which is already a built-in op")
    checkouts = (Path(os.path.relpath(place)) for place in (Path.cwd(), *Path.cwd().parents) if _is_checkout(place))
    root = next(checkouts, Path()) if folder is None else folder.expanduser()
    layout = _CHECKOUT if _is_checkout(root) else _FOLDER
    files = _rendered(layout, name)
    for path in (root / _filled(layout.package, name=name), *(root / path for path in files)):
        if os.path.lexists(path):
            raise FileExistsError(f"{path} exists already; choose another name, or move it away")
    if origin := shadowed_module(name):
        raise ValueError(f"NAME is {name!r}, which would hide the module of that name ({origin})")
    if name in _names_in(_rendered(layout, "_")):
        raise ValueError(f"NAME is {name!r}, which the op's own code uses for something else")
    if layout is _CHECKOUT and not (root / _CONTRIB / "__init__.py").exists():
        files = {Path(_CONTRIB, "__init__.py"): _template("checkout/contrib.py")} | files
    return Plan(name, root, files, layout is _CHECKOUT)


def create(plan: Plan) -> list[Path]:
    """Write all the files or, if that fails, remove those that were written."""
    with contextlib.ExitStack() as undo:
        for relative, text in plan.files.items():
            path = plan.root / relative
            for folder in reversed(path.parents):
                if not folder.is_dir():
                    folder.mkdir()
                    undo.callback(folder.rmdir)
            with path.open("x", encoding="utf-8") as file:
                undo.callback(path.unlink)
                file.write(text)
        undo.pop_all()
    return [plan.root / relative for relative in plan.files]


def next_steps(plan: Plan) -> list[str]:
    *_, test, notebook = plan.files
    steps = [] if plan.root == Path() else [f"cd {shlex.quote(str(plan.root))}"]
    if plan.in_checkout and not Path(serving_kernels.__file__).resolve().is_relative_to(plan.root.resolve()):
        steps.append("pip install --editable .  # another copy of the workbench is installed now")
    if missing := [tool for tool in ("pytest", "nbval") if importlib.util.find_spec(tool) is None]:
        steps.append(f"pip install {' '.join(missing)}")
    return [
        *steps,
        f"workbench check {plan.name}",
        f"pytest --nbval {test} {notebook}",
        f"workbench bench {plan.name}",
        f"workbench sweep {plan.name} --export  # needs a GPU",
    ]


def _is_checkout(folder: Path) -> bool:
    packages = "kernels/serving_kernels", "workbench/builtin_ops"
    return all((folder / package / "__init__.py").is_file() for package in packages)


def _template(name: str) -> str:
    return (_TEMPLATES / f"{name}.template").read_text(encoding="utf-8")


def _filled(text: str, **values: str) -> str:
    return string.Template(text).substitute(values)


def _rendered(layout: _Layout, name: str) -> dict[Path, str]:
    imports = {key: _filled(text, name=name) for key, text in layout.imports.items()}
    files = {}
    for path, template in layout.files.items():
        text = _filled(_template(template), name=name, **imports)
        files[Path(_filled(path, name=name))] = _notebook(text) if path.endswith(".ipynb") else text
    return files


def _notebook(text: str) -> str:
    """Convert text in which each cell starts with `# %%` or `# %% [markdown]` to a notebook's JSON."""
    cells = []
    for index, cell in enumerate(text.split("# %%")[1:]):
        kind, *source = cell.rstrip().splitlines(keepends=True)
        code: dict[str, object] = {"cell_type": "code", "execution_count": None, "outputs": []}
        fields = {"cell_type": "markdown"} if "[markdown]" in kind else code
        cells.append(fields | {"id": f"cell-{index:02}", "metadata": {}, "source": source})
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    metadata = {"kernelspec": kernel, "language_info": {"name": "python"}}
    notebook = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(notebook, indent=1, sort_keys=True) + "\n"


def _names_in(files: dict[Path, str]) -> set[str]:
    nodes = [node for path, text in files.items() if path.suffix == ".py" for node in ast.walk(ast.parse(text))]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return defined | {node.id for node in nodes if isinstance(node, ast.Name)} | {path.stem for path in files}
