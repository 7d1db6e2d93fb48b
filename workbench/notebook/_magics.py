"""The `%%cuda` cell magic. IPython is never imported here: a running shell has already done so."""

import sys
import warnings
from typing import Any

from serving_kernels.runtime import CompileError, CompileWarning

from ._cuda_cell import compile_cell
from ._tracebacks import shorten_tracebacks


def load_ipython_extension(shell: Any) -> None:
    """Add the `%%cuda` magic to an IPython shell. Importing the package calls this, as does `%load_ext workbench`."""

    def cuda(line: str, cell: str) -> None:
        """Compile the cell, and bind each `__global__` function to its name as a `CudaKernel`.

        -D NAME[=VALUE]     a macro's default, which `launch(defines=...)` overrides
        -k [NAME=]KERNEL    an instance of a template, such as -k "scale<float, 4>", or another name for a kernel

        Any other option goes to NVRTC, such as --use_fast_math.
        """
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", CompileWarning)
                kernels = compile_cell(line, cell)
        except (CompileError, ValueError) as error:
            # IPython shows this in place of our frames, which say nothing about the cell.
            shown = f"{type(error).__name__}: {error}".splitlines()
            vars(error)["_render_traceback_"] = lambda: shown
            raise
        shell.push(kernels)
        # Each kernel of the cell is compiled from all of it, and so repeats its warnings.
        said = dict.fromkeys(str(each.message).split("compiled with warnings:\n")[-1] for each in caught)
        print(f"Compiled {', '.join(kernels)}{', with warnings:' if said else '.'}", *said, sep="\n")

    shell.register_magic_function(cuda, "cell")
    shorten_tracebacks(shell)


def register_in_running_shell() -> None:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    if get_ipython is not None and (shell := get_ipython()) is not None:
        load_ipython_extension(shell)
