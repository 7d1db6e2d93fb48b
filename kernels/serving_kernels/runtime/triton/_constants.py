"""Operators on a `tl.constexpr` in the interpreter.

The compiler wraps every constant, and leaves an operation with a block to the block. The interpreter wraps only a
module's `tl.constexpr` globals, so it meets `number % CONSTANT` and `CONSTANT * block`, which Triton does not define.
"""

import operator
from collections.abc import Callable
from typing import Any

import triton.language as tl

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")  # Python reflects these itself


def _method(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    operation = getattr(operator, f"__{name}__")

    def apply(constant: Any, other: Any) -> Any:
        operands = constant.value, other.value if isinstance(other, tl.constexpr) else other
        result = operation(*(operands[::-1] if reflected else operands))
        return result if isinstance(result, tl.tensor) else tl.constexpr(result)

    return apply


_METHODS = {f"__{name}__": _method(name) for name in _ARITHMETIC + _COMPARISONS}
_METHODS |= {f"__r{name}__": _method(name, reflected=True) for name in _ARITHMETIC}


def apply_patches(patches: Any) -> None:
    for name, method in _METHODS.items():
        patches.set_attr(tl.constexpr, name, method)
