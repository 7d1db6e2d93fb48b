"""Make Triton's interpreter compute as a GPU does.

NumPy has no bf16 or fp8, so the interpreter keeps their bits in unsigned integers. Unpatched, it adds and compares
those integers, and its conversions truncate or mishandle subnormals and non-finite values. It also ignores TF32, and
gives a comparison's result the type of its operands, which breaks a mask such as `inside & (row == 0)`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle, _get_np_dtype

# With their names in ml_dtypes.
_STORED_AS_BITS = {
    "bf16": "bfloat16",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e5": "float8_e5m2",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5b16": "float8_e5m2fnuz",
}
_scalar_storage = functools.cache(_get_np_dtype)  # Triton builds its whole table of dtypes on every call


def _storage(kind: Any) -> np.dtype:
    scalar = kind.scalar
    return _scalar_storage(tl.uint64 if scalar.is_ptr() else scalar)


@functools.cache
def _ml_dtypes() -> Any:
    import ml_dtypes  # slow to import

    return ml_dtypes


def _numpy_type(kind: Any) -> Any:
    """The type that computes like `kind`, and does not just hold its bits."""
    return getattr(_ml_dtypes(), _STORED_AS_BITS[kind.name]) if kind.name in _STORED_AS_BITS else _storage(kind)


def widened(value: Any) -> Any:
    """A block of bf16 or fp8 as fp32. Anything else is returned as it is."""
    if not isinstance(value, TensorHandle) or value.dtype.scalar.name not in _STORED_AS_BITS:
        return value
    return TensorHandle(value.data.view(_numpy_type(value.dtype.scalar)).astype(np.float32), tl.float32)


def converted(values: np.ndarray, target: Any, toward_zero: bool = False) -> Any:
    """Convert as PTX's `cvt` does: to nearest even by default, and saturating where the target is fp8 or an integer."""
    storage = _storage(target)
    if target.is_int() and values.dtype.kind == "f" and target != tl.int1:
        return TensorHandle(_saturated(values, storage), target)
    kind = _numpy_type(target)
    if target.is_fp8():
        largest = float(_ml_dtypes().finfo(kind).max)
        values = np.clip(values.astype(np.float32), -largest, largest)
    result = values.astype(kind)
    if toward_zero:
        rounded_away = np.abs(result.astype(np.float64)) > np.abs(values)
        result = result.view(f"u{storage.itemsize}") - rounded_away
    return TensorHandle(result.view(storage), target)


def _saturated(values: np.ndarray, storage: np.dtype) -> np.ndarray:
    """There is no conversion to 8 bits, so such a result is the low byte of a 16-bit one. NaN is 0 below 64 bits."""
    limits = np.iinfo(f"{storage.kind}{max(storage.itemsize, 2)}")
    top_bit = limits.min or limits.max // 2 + 1
    values = np.nan_to_num(values.astype(np.longdouble), nan=top_bit if 8 in (values.itemsize, storage.itemsize) else 0)
    return np.clip(values, limits.min, limits.max).astype(limits.dtype).astype(storage)


def flushed(values: np.ndarray) -> np.ndarray:
    """Triton compiles some fp32 functions so that they take a subnormal number for 0."""
    is_subnormal = values.dtype == np.float32 and np.abs(values) < np.finfo(np.float32).tiny
    return np.where(is_subnormal, values * 0, values)


def _flushing(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda builder, block: original(builder, TensorHandle(flushed(block.data), block.dtype.scalar))


def _fma(builder: Any, *operands: Any) -> Any:
    x, y, z = (widened(each).data.astype(np.longdouble) for each in operands)
    kind = operands[2].dtype.scalar
    return converted((x * y + z).astype(np.float64), kind)


def _umulhi(builder: Any, *operands: Any) -> Any:
    storage = operands[0].data.dtype
    x, y = (
        each.data.view(f"u{storage.itemsize}").astype(object if storage.itemsize == 8 else np.uint64)
        for each in operands
    )
    high = (x * y >> 8 * storage.itemsize).astype(f"u{storage.itemsize}")
    return TensorHandle(high.view(storage), operands[0].dtype.scalar)


# Triton 3.6 gets these wrong: it rounds an fma twice, lets NaN through a maximum, and mishandles unsigned integers.
_WRONG_IN_OLD_TRITON = {
    "create_fma": _fma,
    "create_maxnumf": lambda builder, x, y: builder.binary_op(x, y, np.fmax),
    "create_minnumf": lambda builder, x, y: builder.binary_op(x, y, np.fmin),
    "create_umulhi": _umulhi,
    "get_all_ones_value": lambda builder, kind: TensorHandle(~np.zeros(1, _storage(kind)), kind.scalar),
}


def _cast(builder: Any, source: Any, target: Any, rounding: Any = None) -> Any:
    return converted(widened(source).data, target.scalar, toward_zero=getattr(rounding, "name", "") == "RTZ")


def _arithmetic(original: Callable[..., Any]) -> Callable[..., Any]:
    def operate(builder: Any, first: Any, *rest: Any) -> Any:
        result = original(builder, wide := widened(first), *map(widened, rest))
        if result.data.dtype == np.bool_:
            return TensorHandle(result.data, tl.int1)
        return result if wide is first else converted(result.data, first.dtype.scalar)

    return operate


def _clamp(builder: Any, values: Any, low: Any, high: Any, propagate_nan: Any) -> Any:
    larger, smaller = (np.fmax, np.fmin) if propagate_nan.name == "NONE" else (np.maximum, np.minimum)
    return builder.binary_op(builder.binary_op(values, low, larger), high, smaller)


def _dot(builder: Any, first: Any, second: Any, total: Any, precision: Any, max_imprecise_terms: int) -> Any:
    def factor(block: Any) -> np.ndarray:
        if block.dtype.scalar == tl.float32 and precision.name == "TF32":  # tensor cores ignore the last 13 bits
            return (block.data.view(np.uint32) & 0xFFFFE000).view(np.float32)
        return widened(block).data

    wide = np.promote_types(total.data.dtype, np.float32) if total.dtype.scalar.is_floating() else total.data.dtype
    return converted(np.matmul(factor(first), factor(second), dtype=wide) + widened(total).data, total.dtype.scalar)


def _reduce_or_scan(original: Callable[..., Any]) -> Callable[..., Any]:
    def apply(operation: Any, inputs: Any) -> Any:
        is_sum = isinstance(operation, ReduceOps) and operation.combine_fn is tl.standard._sum_combine
        if is_sum and inputs[0].dtype in (tl.float16, tl.bfloat16):
            return _narrow_sum(operation, inputs[0])
        if not any(values.dtype == tl.bfloat16 for values in inputs):
            return original(operation, inputs)
        results = original(operation, tuple(v.to(tl.float32) if v.dtype == tl.bfloat16 else v for v in inputs))
        results = results if isinstance(results, (tuple, list)) else [results]
        return [r.to(tl.bfloat16) if v.dtype == tl.bfloat16 else r for r, v in zip(results, inputs, strict=True)]

    return apply


def _narrow_sum(operation: Any, block: Any) -> Any:
    """A GPU adds 16-bit values in 16 bits, so each level of the tree is rounded."""
    values = widened(block.handle).data.astype(np.float32)
    for axis in range(values.ndim) if operation.axis is None else [operation.axis]:
        while values.shape[axis] > 1:
            values = widened(converted(np.add(*np.split(values, 2, axis)), block.dtype)).data.astype(np.float32)
    total = values.sum(operation.axis, keepdims=operation.keep_dims)
    return operation.to_tensor(total, tl.float32).to(block.dtype)


def apply_patches(patches: Any) -> None:
    builder = InterpreterBuilder
    replaced = {"cast_impl": _cast, "create_fp_to_fp": _cast, "create_dot": _dot, "create_clampf": _clamp}
    replaced |= {name: _arithmetic(getattr(builder, name)) for name in ("unary_op", "binary_op")}
    replaced |= {f"create_{n}": _flushing(getattr(builder, f"create_{n}")) for n in ("floor", "ceil", "sqrt", "rsqrt")}
    replaced |= _WRONG_IN_OLD_TRITON
    for name, method in replaced.items():
        patches.set_attr(builder, name, method)
    patches.set_attr(builder, "get_bf16", lambda _, value: converted(np.array([value], np.float32), tl.bfloat16))
    patches.set_attr(interpreter, "_get_np_dtype", _storage)
    for operations in (ReduceOps, ScanOps):
        patches.set_attr(operations, "apply_impl", _reduce_or_scan(operations.apply_impl))
