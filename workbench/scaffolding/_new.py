"""Write a working op from the templates: into a checkout's layout, or as one folder anywhere else."""

import ast
import contextlib
import importlib.util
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
_LONGEST_NAME = 32  # with which the templates' lines still fit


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
        "notebooks/contrib/$name.ipynb": "notebook.ipynb",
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
        "$name/$name.ipynb": "notebook.ipynb",
    },
    {
        "declaration_imports": "from workbench import grid, op\n\nfrom . import public, reference, triton_impl",
        "test_imports": "import workbench as wb\n\nfrom . import $name\nfrom .workbench_op import $name as op",
    },
)


@dataclass(frozen=True)
class Plan:
    """`files` holds the text for each path below `root`."""

    name: str
    root: Path
    files: dict[Path, str]
    in_checkout: bool


def plan_for(name: str, folder: Path | None, taken: Collection[str]) -> Plan:
    """Without `folder`, anywhere in a checkout counts as its root. `taken` are the names of the built-in ops."""
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or len(name) > _LONGEST_NAME:
        needed = f"up to {_LONGEST_NAME} letters, digits and underscores, starting with a letter"
        raise ValueError(f"NAME is {name!r} but must be {needed}, such as rms_norm")
    if keyword.iskeyword(name):
        raise ValueError(f"NAME is {name!r}, which is a Python keyword")
    if name in taken:
        raise ValueError(f"NAME is {name!r}, which is already a built-in op")
    around = (Path(os.path.relpath(place)) for place in (Path.cwd(), *Path.cwd().parents) if _is_checkout(place))
    root = next(around, Path()) if folder is None else folder.expanduser()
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
    """Writes every file, or takes back what it has written."""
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
    return all(
        (folder / package / "__init__.py").is_file() for package in ("kernels/serving_kernels", "workbench/builtin_ops")
    )


def _template(name: str) -> str:
    return (_TEMPLATES / f"{name}.template").read_text(encoding="utf-8")


def _filled(text: str, **values: str) -> str:
    return string.Template(text).substitute(values)


def _rendered(layout: _Layout, name: str) -> dict[Path, str]:
    imports = {key: _filled(text, name=name) for key, text in layout.imports.items()}
    return {
        Path(_filled(path, name=name)): _filled(_template(template), name=name, **imports)
        for path, template in layout.files.items()
    }


def _names_in(files: dict[Path, str]) -> set[str]:
    nodes = [node for path, text in files.items() if path.suffix == ".py" for node in ast.walk(ast.parse(text))]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return defined | {node.id for node in nodes if isinstance(node, ast.Name)} | {path.stem for path in files}
