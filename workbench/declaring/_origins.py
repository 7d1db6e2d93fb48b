"""Find where code comes from: whether a package is installed or the user's own, and the source of a function."""

import ast
import functools
import importlib.util
import inspect
import linecache
import sys
import textwrap
import types
from pathlib import Path
from typing import Any


def is_installed(package: str) -> bool:
    """Whether the package is part of Python or was installed by a package manager. An editable install is neither."""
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
    return _is_package_root(path.parent.parent if path.stem == "__init__" else path.parent)


@functools.cache
def _is_package_root(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


def source_text(code: types.CodeType) -> str:
    """The same as `inspect.getsource`, which is slow because it searches every loaded module for a cell's file."""
    linecache.checkcache(code.co_filename)
    lines = tuple(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :])
    is_definition = lines and lines[0].lstrip().startswith(("def ", "@"))
    return _first_block(lines) if is_definition else inspect.getsource(code)


@functools.lru_cache(1024)
def _first_block(lines: tuple[str, ...]) -> str:
    return "".join(inspect.getblock(list(lines)))


@functools.lru_cache(1024)
def parsed(source: str) -> ast.AST:
    """Callers share the tree, so they must not change it."""
    return ast.parse(source)


@functools.lru_cache(4096)
def nodes_of(tree: ast.AST | None, *kinds: type[ast.AST]) -> tuple[Any, ...]:
    return tuple(node for node in ast.walk(tree) if isinstance(node, kinds)) if tree else ()


def syntax_of(code: types.CodeType) -> ast.AST | None:
    try:
        if code.co_name != "<lambda>":
            return parsed(textwrap.dedent(source_text(code)))
        # inspect would give the whole statement, such as the function that the lambda helps to decorate.
        tree = parsed("".join(linecache.getlines(code.co_filename)))
    except (OSError, SyntaxError):
        return None
    positions = [(line, start) for line, _, start, end in code.co_positions() if line and start is not None and end]
    lambdas = [node for node in nodes_of(tree, ast.Lambda) if node.lineno == code.co_firstlineno]
    enclosing = [node for node in lambdas if all(_contains(node, position) for position in positions)]
    return enclosing[-1] if enclosing and positions else None  # the walk reaches the innermost last


def _contains(node: ast.Lambda, position: tuple[int, int]) -> bool:
    body = node.body
    return (body.lineno, body.col_offset) <= position <= (body.end_lineno or 0, body.end_col_offset or 0)
