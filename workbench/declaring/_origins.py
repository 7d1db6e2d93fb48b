"""Where code comes from: an installed library or the user's own files, and which text defines a function."""

import ast
import functools
import importlib.util
import inspect
import linecache
import sys
import textwrap
import types
from pathlib import Path


def is_installed(package: str) -> bool:
    """Part of Python or installed by a package manager, which an editable install is not."""
    if package in sys.stdlib_module_names:
        return True
    if package in sys.modules:
        origin = getattr(sys.modules[package], "__file__", None)
    else:
        spec = importlib.util.find_spec(package) if package.isidentifier() else None
        origin = spec.origin if spec else None
    if origin is None:
        return False
    path = Path(origin)
    return _holds_packages(path.parent.parent if path.stem == "__init__" else path.parent)


@functools.cache
def _holds_packages(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


def syntax_of(code: types.CodeType) -> ast.AST | None:
    try:
        if code.co_name != "<lambda>":
            return ast.parse(textwrap.dedent(inspect.getsource(code)))
        # inspect would give the whole statement, such as the function that the lambda helps to decorate.
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (OSError, SyntaxError):
        return None
    spots = [(line, start) for line, _, start, end in code.co_positions() if line and start is not None and end]
    holders = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno and all(_holds(node, s) for s in spots)
    ]
    return holders[-1] if holders and spots else None  # the walk reaches the innermost last


def _holds(node: ast.Lambda, spot: tuple[int, int]) -> bool:
    body = node.body
    return (body.lineno, body.col_offset) <= spot <= (body.end_lineno or 0, body.end_col_offset or 0)
