"""Show a kernel from its real file."""

import inspect
from typing import Any

from serving_kernels.runtime import CudaKernel

from .._op import Impl


def show_source(kernel: Any) -> Any:
    """A Triton kernel, a `CudaKernel`, a function or an implementation, highlighted in a notebook."""
    from IPython.display import Markdown

    if isinstance(kernel, CudaKernel):
        language, text = "cpp", kernel.source
    else:
        function = kernel.function if isinstance(kernel, Impl) else getattr(kernel, "fn", kernel)
        language, text = "python", inspect.getsource(function)
    return Markdown(f"````{language}\n{text.rstrip()}\n````")
