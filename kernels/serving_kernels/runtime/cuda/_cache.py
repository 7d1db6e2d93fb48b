"""The disk cache of compiled CUDA kernels: one checksummed file for each program and compiler version."""

import dataclasses
import hashlib
import json
import warnings
from pathlib import Path

from ..files import user_dir, write_atomically
from . import _nvrtc
from ._nvrtc import Binary, Program

# This is part of the cache key. Increase it when the file layout, the signature probe or the fixed options change.
_FORMAT = 2


def cache_dir() -> Path:
    """Return the folder in which compiled CUDA kernels are cached. It is safe to delete.

    It is `$SERVING_KERNELS_CACHE` if that is set, and otherwise `serving_kernels` in the user's cache folder.
    """
    return user_dir("SERVING_KERNELS_CACHE", "XDG_CACHE_HOME", "~/.cache")


def load_or_build(program: Program, included: str) -> Binary:
    """`included` is a hash of the files that the program includes from disk.

    This needs no lock: if several processes miss at once, each compiles the program and writes the file atomically.
    """
    identity = json.dumps([_FORMAT, _nvrtc.compiler_version(), included, dataclasses.astuple(program)])
    path = cache_dir() / f"{_digest(identity.encode()).decode()}.bin"
    if (binary := _read(path, program)) is None:
        binary = _nvrtc.build(program)
        _write(path, binary)
    return binary


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _read(path: Path, program: Program) -> Binary | None:
    try:
        checksum, _, body = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _digest(body):
        warnings.warn(f"{path} is damaged; compiling it again", stacklevel=2)
        return None
    header, _, cubin = body.partition(b"\n")
    symbol, parameters, messages = json.loads(header)
    return Binary(cubin, symbol, tuple(parameters), messages, program)


def _write(path: Path, binary: Binary) -> None:
    body = json.dumps([binary.symbol, binary.parameters, binary.warnings]).encode() + b"\n" + binary.cubin
    try:
        write_atomically(path, _digest(body) + b"\n" + body)
    except OSError as error:
        advice = "set SERVING_KERNELS_CACHE to a folder that can be written"
        warnings.warn(f"cannot cache kernels in {path.parent} ({error.strerror}); {advice}", stacklevel=2)
