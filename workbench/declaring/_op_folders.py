"""Find and import an op's own folder. Nothing is added to `sys.path`, so no file beside the folder is imported."""

import importlib
import importlib.util
import sys
from pathlib import Path

from ._op import Op

# A folder is an op's only if it has this file.
DECLARATION = "workbench_op.py"

_loaded: dict[str, tuple[dict[Path, bytes], Op]] = {}


def find_op_folder(name: object) -> Path | None:
    """Find the op's folder of that name, which must be the current folder or lie directly in it."""
    if not (isinstance(name, str) and name.isidentifier()):
        return None
    here = Path.cwd()
    return next((f for f in (here / name, here) if f.name == name and (f / DECLARATION).is_file()), None)


def op_folder_of(path: Path) -> Path | None:
    """The op's folder, if `path` is such a folder or the declaration in one."""
    folder = path.parent if path.name == DECLARATION else path
    is_package = all((folder / name).is_file() for name in (DECLARATION, "__init__.py"))
    return folder.resolve() if is_package else None


def shadowed_module(name: str) -> str | None:
    """The location of the module that an op's package of this name would hide, if any. Another op does not count."""
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
        places = list(getattr(sys.modules[name], "__path__", []))
    elif (spec := importlib.util.find_spec(name)) is not None:
        origin, places = spec.origin, list(spec.submodule_search_locations or [])
    else:
        return None
    if name in _loaded or any(Path(place, DECLARATION).is_file() for place in places):
        return None
    return origin or next(iter(places), "built-in")


def load_op_folder(folder: Path) -> Op:
    """Import the folder's op, and import it again when a file changes, so that a check never passes an old kernel."""
    name = folder.name
    sources = {path: path.read_bytes() for path in _sources(folder)}
    if name not in _loaded or _loaded[name][0] != sources or name not in sys.modules:
        if not name.isidentifier():
            raise ValueError(f"{folder} is imported as a package, so its name must be a Python identifier")
        if origin := shadowed_module(name):
            raise ValueError(f"{folder} would hide the module {name} ({origin}): rename the folder and its op")
        _loaded.pop(name, None)
        _loaded[name] = sources, _import(folder)
    return _loaded[name][1]


def _sources(folder: Path) -> list[Path]:
    """List the package's Python and CUDA files. Other subfolders, such as a venv, may be large and are skipped."""
    inner = [path.parent for path in folder.glob("*/__init__.py")]
    own = [path for path in folder.iterdir() if path.suffix in (".py", ".cu", ".cuh") and path.is_file()]
    return own + [path for package in inner for path in _sources(package)]


def _import(folder: Path) -> Op:
    name = folder.name
    _unload(name)
    importlib.invalidate_caches()
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    package = sys.modules[name] = importlib.util.module_from_spec(spec)
    # After an edit in the same second that keeps the file's size, Python would use the stale cached bytecode.
    setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        spec.loader.exec_module(package)
        declared = vars(importlib.import_module(f"{name}.{Path(DECLARATION).stem}")).values()
        if (op := next((op for op in declared if isinstance(op, Op) and op.name == name), None)) is None:
            raise ValueError(f"{folder / DECLARATION} declares no op with its folder's name, {name}")
        return op
    except BaseException:
        _unload(name)
        raise
    finally:
        sys.dont_write_bytecode = setting


def _unload(package: str) -> None:
    for name in list(sys.modules):
        # pytest may be in the middle of importing the folder's test.
        if name.partition(".")[0] == package and not name.startswith(f"{package}.test_"):
            del sys.modules[name]
