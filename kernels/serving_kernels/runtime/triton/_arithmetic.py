"""Make Triton's interpreter compute as a GPU does.

NumPy has no bf16, so the interpreter keeps the bits in uint16. Unpatched, it adds and compares those
integers, and it truncates where a GPU rounds to nearest even. It also gives a comparison's result the type
of its operands, which breaks a mask such as `inside & (row == 0)`.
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


def _to_bf16(values: np.ndarray) -> Any:
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16), tl.bfloat16)


def _cast(original: Callable[..., Any]) -> Callable[..., Any]:
    def cast(builder: Any, source: Any, target: Any) -> Any:
        if target.scalar == tl.bfloat16:
            return _to_bf16(widened(source).data)
        return original(builder, widened(source), target)

    return cast


def _arithmetic(original: Callable[..., Any]) -> Callable[..., Any]:
    def operate(builder: Any, first: Any, *rest: Any) -> Any:
        result = original(builder, widened(first), *map(widened, rest))
        if result.data.dtype == np.bool_:
            return TensorHandle(result.data, tl.int1)
        return _to_bf16(result.data) if first.dtype.scalar == tl.bfloat16 else result

    return operate


def _dot(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda builder, first, second, *rest: original(builder, widened(first), widened(second), *rest)


def _reduce_or_scan(original: Callable[..., Any]) -> Callable[..., Any]:
    def apply(operation: Any, inputs: Any) -> Any:
        if not any(values.dtype == tl.bfloat16 for values in inputs):
            return original(operation, inputs)
        results = original(operation, tuple(v.to(tl.float32) if v.dtype == tl.bfloat16 else v for v in inputs))
        results = results if isinstance(results, (tuple, list)) else [results]
        return [r.to(tl.bfloat16) if v.dtype == tl.bfloat16 else r for r, v in zip(results, inputs, strict=True)]

    return apply


def apply_patches(patches: Any) -> None:
    builder = InterpreterBuilder
    patches.set_attr(builder, "cast_impl", _cast(builder.cast_impl))
    patches.set_attr(builder, "get_bf16", lambda _, value: _to_bf16(np.array([value], np.float32)))
    for name in ("unary_op", "binary_op", "create_fma"):
        patches.set_attr(builder, name, _arithmetic(getattr(builder, name)))
    patches.set_attr(builder, "create_dot", _dot(builder.create_dot))
    for operations in (ReduceOps, ScanOps):
        patches.set_attr(operations, "apply_impl", _reduce_or_scan(operations.apply_impl))
