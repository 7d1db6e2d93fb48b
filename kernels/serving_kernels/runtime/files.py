"""Where per-user files live, and how to write one that other processes may be reading."""

import contextlib
import os
import shutil
import sys
import uuid
from pathlib import Path


def user_dir(variable: str, xdg_variable: str, xdg_default: str) -> Path:
    if override := os.environ.get(variable):
        return Path(override).expanduser()
    try:
        return Path(os.environ.get(xdg_variable) or xdg_default).expanduser() / "serving_kernels"
    except RuntimeError:  # the user has no home folder, as in a container
        return Path("/nonexistent/serving_kernels")


def write_atomically(path: Path, content: bytes) -> None:
    """Write `path` so that readers see either the old file or the new one. A link and the file's permissions stay."""
    if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout
        path.write_bytes(content)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(content)
        with contextlib.suppress(OSError):
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def explain_unwritable_cache(error: BaseException) -> None:
    """If Triton raised `error` because it cannot write its cache, add a note that says which variable to set."""
    if isinstance(error, OSError) and isinstance(error.filename, str) and (triton := sys.modules.get("triton")):
        cache, failed = Path(triton.knobs.cache.dir), Path(error.filename)
        note = f"Triton cannot write its cache, {cache}: set TRITON_CACHE_DIR to a folder that can be written."
        if (cache.is_relative_to(failed) or failed.is_relative_to(cache)) and note not in vars(error).get(
            "__notes__", ()
        ):
            error.add_note(note)
