"""Show a kernel from its real file."""

import inspect
from pathlib import Path
from typing import Any

from serving_kernels.runtime import CudaKernel

from ..declaring import Impl


def show_source(kernel: Any) -> Any:
    """Show the highlighted source of a Triton kernel, a `CudaKernel`, a function, an implementation or a `Path`."""
    from IPython.display import Markdown

    if isinstance(kernel, CudaKernel):
        language, text = "c++", kernel.source
    elif isinstance(kernel, Path):
        language, text = "python" if kernel.suffix == ".py" else "c++", kernel.read_text(encoding="utf-8")
    else:
        function = kernel.function if isinstance(kernel, Impl) else getattr(kernel, "fn", kernel)
        if not (callable(function) or inspect.ismodule(function) or inspect.iscode(function)):
            raise TypeError(f"kernel is {type(kernel).__name__} but must be a kernel, a function or a Path")
        language, text = "python", inspect.getsource(function)
    return Markdown(f"````{language}\n{text.rstrip()}\n````")
