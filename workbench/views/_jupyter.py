"""Find out whether this process is a Jupyter kernel, without importing IPython."""

import sys
from typing import Any


def running_kernel() -> Any:
    """The shell of the Jupyter kernel that this process is, or None."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_ipython and get_ipython()
    return shell if hasattr(shell, "kernel") else None
