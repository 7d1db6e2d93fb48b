"""Let the interpreter run NVIDIA's math library and dependent launch, and name what it cannot run."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import cuda
from triton.language.extra import libdevice as portable_libdevice
from triton.runtime import interpreter

from ..target import NoGpuError
from ._arithmetic import converted, flushed, widened


class NotInterpretable(NoGpuError):
    """A Triton kernel uses something that only a GPU can run, such as inline assembly."""


def _round_half_away(x: np.ndarray) -> np.ndarray:
    return np.copysign(np.floor(np.abs(x) + 0.5), x)


def _special(name: str, x: np.ndarray) -> np.ndarray:
    return getattr(torch.special, name)(torch.from_numpy(x)).numpy()


def _unsigned(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


_bit_length = np.vectorize(lambda x: int(x).bit_length())
_ROUNDINGS = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}
_SAME_IN_NUMPY = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh floor ceil trunc rint"
_SAME_IN_NUMPY += " copysign fmod hypot isnan isinf signbit abs fabs fmin fmax ldexp"
_IN_TORCH = {"erf": "erf", "erfc": "erfc", "erfinv": "erfinv", "lgamma": "gammaln"}

# By libdevice's name, without `__nv_`, `fast_`, the `f` of fp32 and the `_rn` of rounding to nearest.
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **{name: functools.partial(_special, in_torch) for name, in_torch in _IN_TORCH.items()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{f"{a}2{b}_{mode}": _ROUNDINGS[mode] for a in ("float", "double") for b in ("int", "ll") for mode in _ROUNDINGS},
    **{"nearbyint": np.rint, "llrint": np.rint, "round": _round_half_away, "llround": _round_half_away},
    **{"pow": np.power, "powi": np.power, "finite": np.isfinite, "rcp": np.reciprocal},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "divide": np.divide},
    "normcdf": lambda x: _special("erfc", -x / np.sqrt(2)) / 2,
    "exp10": lambda x: 10.0**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda x, y, z: x * y + z,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "popc": lambda x: np.vectorize(int.bit_count)(_unsigned(x).astype(object)),
    "clz": lambda x: 8 * x.itemsize - _bit_length(_unsigned(x)),
    "ffs": lambda x: _bit_length(_unsigned(x & -x)),
}
_FLUSHING = re.compile(r"__nv_f?(floor|ceil|saturate|fmod|r?sqrt|float2|add|sub|mul|div|rcp|fma(?!x))")


@functools.cache
def _function(symbol: str) -> Callable[..., np.ndarray]:
    name = re.sub(r"^__nv_(fast_)?", "", symbol)
    bare = name.removesuffix("_rn")
    for candidate in (name, bare, bare.removesuffix("f"), bare.removesuffix("ll"), re.sub(r"^[fd]|f$", "", bare)):
        if candidate in _FUNCTIONS:
            return _FUNCTIONS[candidate]
    raise NotInterpretable(f"the interpreter cannot run libdevice's {name}")


def _call_libdevice(
    builder: Any, library: str, path: str, symbol: str, args: list[Any], result: Any, pure: bool
) -> Any:
    """Computes in fp64 and rounds once, which is within the last bit or two of the library's own results."""
    flush = flushed if _FLUSHING.match(symbol) else np.asarray
    arrays = [flush(widened(arg).data) for arg in args]
    values = _function(symbol)(*(array.astype(np.float64) if array.dtype.kind == "f" else array for array in arrays))
    if values.dtype.kind == arrays[0].dtype.kind == "f":
        values = flush(values.astype(arrays[0].dtype))
    return converted(values, result.scalar)


def _inline_assembly(*_: Any) -> None:
    raise NotInterpretable("the interpreter cannot run inline assembly")


def apply_patches(patches: Any) -> None:
    patches.set_attr(interpreter.InterpreterBuilder, "create_extern_elementwise", _call_libdevice)
    patches.set_attr(interpreter.InterpreterBuilder, "create_inline_asm", _inline_assembly)
    for name, function in vars(cuda.libdevice).items():
        if tl.core.is_builtin(function):
            bound = functools.partial(function, _semantic=interpreter.interpreter_semantic)
            # The portable module holds only stubs, which the compiler replaces with those of its target.
            for module in (cuda.libdevice, portable_libdevice):
                patches.set_attr(module, name, bound)
    for name in ("gdc_wait", "gdc_launch_dependents"):  # interpreted launches never overlap
        for module in (cuda, cuda.gdc):
            patches.set_attr(module, name, lambda: None)
