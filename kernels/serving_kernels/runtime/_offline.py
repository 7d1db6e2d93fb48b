"""Compile a Triton launch for a GPU that need not be there, specialised as the real launch would be."""

import warnings
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from ._interpreter import language_lock
from ._target import Compiled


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
    with warnings.catch_warnings():  # about a default of Triton's, which a real launch warns of too
        warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
        options, signature, constants, hints = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
    with language_lock:
        source = ASTSource(kernel, signature, constants, hints)
        compiled = triton.compile(source, target=target, options=options.__dict__)
    return Compiled(kernel.fn.__name__, f"sm_{capability}", compiled.asm["cubin"])
