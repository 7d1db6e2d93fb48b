"""Call one of `torch.ops.serving_kernels` from code that `torch.compile` is tracing."""

from typing import Any

import torch

_TRACEABLE = (torch.Tensor, bool, int, float, str, type(None), torch.SymInt, torch.SymFloat)


def call_op(op: Any, *args: Any) -> Any:
    if all(isinstance(arg, _TRACEABLE) for arg in args):
        return op(*args)
    # The compiler takes a NumPy number for a tensor, so that call is left out of its graph.
    return torch.compiler.disable(_with_plain_numbers)(op, *args)


def _with_plain_numbers(op: Any, *args: Any) -> Any:
    return op(*(arg.item() if type(arg).__module__ == "numpy" else arg for arg in args))
