"""Where per-user files live, and how to write one that other processes may be reading."""

import os
import uuid
from pathlib import Path


def user_dir(variable: str, xdg_variable: str, xdg_default: str) -> Path:
    if override := os.environ.get(variable):
        return Path(override).expanduser()
    return Path(os.environ.get(xdg_variable) or xdg_default).expanduser() / "serving_kernels"


def write_atomically(path: Path, content: bytes) -> None:
    """Write `path` so that readers see either the old file or the new one, never a partial one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
