"""Make Triton's interpreter treat bf16 as a GPU does.

NumPy has no bf16, so the interpreter keeps the bits in uint16. Left alone, it adds and compares those
integers, and it truncates where a GPU rounds to nearest even.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle


def _widen(value: Any) -> Any:
    if not isinstance(value, TensorHandle) or value.dtype.scalar != tl.bfloat16:
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(values: np.ndarray) -> Any:
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16), tl.bfloat16)


def _cast(original: Callable[..., Any]) -> Callable[..., Any]:
    def cast(builder: Any, source: Any, target: Any) -> Any:
        if target.scalar == tl.bfloat16:
            return _narrow(_widen(source).data)
        return original(builder, _widen(source), target)

    return cast


def _arithmetic(original: Callable[..., Any]) -> Callable[..., Any]:
    def operate(builder: Any, first: Any, *rest: Any) -> Any:
        result = original(builder, _widen(first), *map(_widen, rest))
        is_comparison = result.data.dtype == np.bool_
        return _narrow(result.data) if first.dtype.scalar == tl.bfloat16 and not is_comparison else result

    return operate


def _summation(original: Callable[..., Any]) -> Callable[..., Any]:
    def total(operation: Any, values: Any) -> Any:
        if values.dtype != tl.bfloat16:
            return original(operation, values)
        result = original(operation, values.to(tl.float32))
        return (
            [part.to(tl.bfloat16) for part in result] if isinstance(result, list) else result.to(tl.bfloat16)
        )

    return total


def correct(patches: Any) -> None:
    builder = InterpreterBuilder
    patches.set_attr(builder, "cast_impl", _cast(builder.cast_impl))
    patches.set_attr(builder, "get_bf16", lambda _, value: _narrow(np.array([value], np.float32)))
    for name in ("unary_op", "binary_op", "create_fma"):
        patches.set_attr(builder, name, _arithmetic(getattr(builder, name)))
    patches.set_attr(ReduceOps, "sum", _summation(ReduceOps.sum))
    patches.set_attr(ScanOps, "cumsum", _summation(ScanOps.cumsum))
