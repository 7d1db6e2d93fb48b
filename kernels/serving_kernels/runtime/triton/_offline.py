"""Compile a Triton launch for a GPU that need not be present, specialised as the real launch would be."""

import functools
import hashlib
import linecache
import os
import re
import warnings
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from ..target import Compiled, Listing
from ._interpreter import language_lock


def compile_launch(kernel: Any, args: tuple, kwargs: dict[str, Any], capability: int) -> Compiled:
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    # JITFunction.run adds these too. They are part of the key under which Triton caches the result.
    kwargs = {
        **kwargs,
        "debug": kwargs.get("debug", kernel.debug) or triton.knobs.runtime.debug,
        "instrumentation_mode": triton.knobs.compilation.instrumentation_mode,
    }
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    with warnings.catch_warnings():  # Triton warns about one of its defaults, as it does in a real launch
        warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
        options, signature, constants, hints = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
    with language_lock:
        source = ASTSource(kernel, signature, constants, hints)
        compiled = triton.compile(source, target=target, options=options.__dict__)
    listing = functools.partial(_listing, source, target, options)
    return Compiled(
        kernel.fn.__name__, f"sm_{capability}", compiled.asm["cubin"],
        _listing=listing, _launch_shared_bytes=compiled.metadata.shared, _threads=32 * compiled.metadata.num_warps,
    )  # fmt: skip


class _LocatedSource(ASTSource):
    """A source whose cache key also covers its IR, and therefore the file names in that IR."""

    def __init__(self, source: ASTSource, module: str) -> None:
        self.__dict__ = dict(vars(source))
        self._module = module

    def hash(self) -> str:
        return hashlib.sha256((super().hash() + self._module).encode()).hexdigest()


def _listing(source: ASTSource, target: GPUTarget, options: Any) -> Listing:
    backend, context = make_backend(target), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    with language_lock:
        compiled = triton.compile(source, target=target, options=options.__dict__)
        codegen = backend.get_codegen_implementation(options)
        module = str(source.make_ir(target, options, codegen, backend.get_module_map(), context))
        # Triton's cache ignores file names, so a cached kernel's line info may point into an old notebook's cells.
        if module != compiled.asm.get("source"):
            compiled = triton.compile(_LocatedSource(source, module), target=target, options=options.__dict__)
    library = os.path.dirname(triton.__file__) + os.sep
    paths = dict.fromkeys(map(unescaped, re.findall(r'loc\("([^"]*)":\d+', module)))
    sources = {
        path: {number: line.rstrip() for number, line in enumerate(linecache.getlines(path), 1)}
        for path in paths
        if not path.startswith(library)
    }
    asm, metadata = compiled.asm, compiled.metadata
    return Listing(metadata.name, asm["cubin"], asm["ptx"], sources, asm["ttir"], asm["ttgir"])


def unescaped(path: str) -> str:
    """Decode a path from MLIR, which writes each non-ASCII byte as a backslash and two hex digits."""
    return os.fsdecode(re.sub(rb"\\([0-9A-F]{2})", lambda match: bytes.fromhex(match[1].decode()), path.encode()))
