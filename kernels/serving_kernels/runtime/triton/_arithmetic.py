"""Make Triton's interpreter compute as a GPU does.

NumPy has no bf16, so the interpreter keeps the bits in uint16. Left alone, it adds and compares those
integers, and it truncates where a GPU rounds to nearest even. It also labels a comparison with its
operands' type, which spoils a mask such as `inside & (row == 0)`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle


def widened(value: Any) -> Any:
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
            return _narrow(widened(source).data)
        return original(builder, widened(source), target)

    return cast


def _arithmetic(original: Callable[..., Any]) -> Callable[..., Any]:
    def operate(builder: Any, first: Any, *rest: Any) -> Any:
        result = original(builder, widened(first), *map(widened, rest))
        if result.data.dtype == np.bool_:
            return TensorHandle(result.data, tl.int1)
        return _narrow(result.data) if first.dtype.scalar == tl.bfloat16 else result

    return operate


def _dot(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda builder, first, second, *rest: original(builder, widened(first), widened(second), *rest)


def _fold(original: Callable[..., Any]) -> Callable[..., Any]:
    def fold(operation: Any, inputs: Any) -> Any:
        if not any(values.dtype == tl.bfloat16 for values in inputs):
            return original(operation, inputs)
        results = original(operation, tuple(v.to(tl.float32) if v.dtype == tl.bfloat16 else v for v in inputs))
        results = results if isinstance(results, (tuple, list)) else [results]
        return [r.to(tl.bfloat16) if v.dtype == tl.bfloat16 else r for r, v in zip(results, inputs, strict=True)]

    return fold


def correct(patches: Any) -> None:
    builder = InterpreterBuilder
    patches.set_attr(builder, "cast_impl", _cast(builder.cast_impl))
    patches.set_attr(builder, "get_bf16", lambda _, value: _narrow(np.array([value], np.float32)))
    for name in ("unary_op", "binary_op", "create_fma"):
        patches.set_attr(builder, name, _arithmetic(getattr(builder, name)))
    patches.set_attr(builder, "create_dot", _dot(builder.create_dot))
    for folds in (ReduceOps, ScanOps):
        patches.set_attr(folds, "apply_impl", _fold(folds.apply_impl))
