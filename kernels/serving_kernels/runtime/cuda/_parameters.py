"""A CUDA kernel's parameter types, and Python arguments converted to them.

The driver copies raw bytes, so an int passed for a float, or bf16 for `float*`, would run and give
garbage. The types come from the compiler: a template, the probe, encodes them in a symbol's mangled name.
"""

import ctypes
import numbers
import re
from collections.abc import Callable
from typing import Any

import torch

# For each C type: its one-letter code, the tensor dtype that a pointer to it accepts, and its ctypes type.
_TYPES: dict[str, tuple[str, torch.dtype, Any]] = {
    "float": ("f", torch.float32, ctypes.c_float),
    "double": ("d", torch.float64, ctypes.c_double),
    "__half": ("e", torch.float16, None),
    "__nv_bfloat16": ("E", torch.bfloat16, None),
    "bool": ("t", torch.bool, ctypes.c_bool),
    "signed char": ("b", torch.int8, ctypes.c_int8),
    "unsigned char": ("B", torch.uint8, ctypes.c_uint8),
    "short": ("h", torch.int16, ctypes.c_int16),
    "unsigned short": ("H", torch.uint16, ctypes.c_uint16),
    "int": ("i", torch.int32, ctypes.c_int32),
    "unsigned": ("I", torch.uint32, ctypes.c_uint32),
    "long": ("l", torch.int64, ctypes.c_int64),
    "unsigned long": ("L", torch.uint64, ctypes.c_uint64),
    "long long": ("q", torch.int64, ctypes.c_int64),
    "unsigned long long": ("Q", torch.uint64, ctypes.c_uint64),
}
_BY_CODE = {code: (name, dtype, ctype) for name, (code, dtype, ctype) in _TYPES.items()}
# The C type that a dtype becomes in a macro. For int64, "long long" wins because it is listed after "long".
C_TYPES = {dtype: name for name, (_, dtype, _) in _TYPES.items() if dtype.is_signed or dtype.itemsize == 1}

# Every name has a prefix, because the user's macros also apply to this code.
_CODES = "\n".join(
    f"template <> struct sk_code<{name}> {{ enum {{ sk_kind = '=', sk_type = '{code}' }}; }};"
    for name, (code, _, _) in _TYPES.items()
)
PROBE = f"""
struct __half;
struct __nv_bfloat16;
template <class sk_T> struct sk_code {{ enum {{ sk_kind = '=', sk_type = '?' }}; }};
{_CODES}
template <class sk_T> struct sk_code<const sk_T> : sk_code<sk_T> {{}};
template <class sk_T> struct sk_code<sk_T*> {{ enum {{ sk_kind = '*', sk_type = sk_code<sk_T>::sk_type }}; }};
template <int... sk_codes> struct sk_list {{}};
template <class... sk_T>
__device__ sk_list<(sk_code<sk_T>::sk_kind * 256 + sk_code<sk_T>::sk_type)...> sk_describe(void (*)(sk_T...));
template <class sk_T> __device__ char sk_signature;
"""


def probe_expression(entry: str) -> str:
    return f"&sk_signature<decltype(sk_describe(&{entry}))>"


def parameter_codes(mangled_probe: str) -> tuple[str, ...]:
    """Decode the probe into two characters per parameter: '*f' is `float*`, '=i' is `int`, '*?' any other pointer."""
    return tuple(int(number).to_bytes(2).decode() for number in re.findall(r"Li(\d+)E", mangled_probe))


class Converter:
    """Turns Python arguments into the values and ctypes types that the driver takes."""

    def __init__(self, entry: str, parameters: tuple[str, ...]) -> None:
        self._entry = entry
        self._converters = [(_for_pointer if code[0] == "*" else _for_scalar)(code[1]) for code in parameters]
        self._types = tuple(ctype for _, ctype in self._converters)

    def __call__(self, args: tuple[Any, ...]) -> tuple[tuple, tuple]:
        if len(args) != len(self._converters):
            raise TypeError(f"{self._entry} takes {len(self._converters)} arguments but got {len(args)}")
        values: list[int | float] = []
        try:
            for (convert, _), arg in zip(self._converters, args, strict=True):
                values.append(convert(arg))
        except (TypeError, ValueError) as error:
            raise type(error)(f"argument {len(values) + 1} of {self._entry} {error}") from None
        return tuple(values), self._types


def _for_pointer(code: str) -> tuple[Callable[[Any], Any], Any]:
    name, dtype, _ = _BY_CODE.get(code, ("void", None, None))

    def convert(arg: Any) -> int:
        if arg is None:
            return 0
        if not isinstance(arg, torch.Tensor):
            raise TypeError(f"is a pointer and needs a tensor or None, but got {type(arg).__name__}")
        if dtype is not None and arg.dtype is not dtype:
            # Bit masks are signed in torch and unsigned in C, so integers need only agree in width.
            are_integers = not (dtype.is_floating_point or arg.is_floating_point())
            if not (are_integers and arg.itemsize == dtype.itemsize):
                raise TypeError(f"is {name}* but the tensor is {arg.dtype}")
        return arg.data_ptr()

    return convert, ctypes.c_void_p


def _for_scalar(code: str) -> tuple[Callable[[Any], Any], Any]:
    name, dtype, ctype = _BY_CODE.get(code, ("", torch.float32, None))

    def unsupported(arg: Any) -> None:
        raise TypeError("has a type that Python cannot pass: use pointers, integers, float, double or bool")

    def real(arg: Any) -> float:
        if not isinstance(arg, (float, numbers.Real)):
            raise TypeError(f"is {name} but got {type(arg).__name__}")
        return float(arg)

    def integer(arg: Any) -> int:
        if not isinstance(arg, (int, numbers.Integral)):
            raise TypeError(f"is {name} but got {type(arg).__name__}")
        if not low <= int(arg) <= high:
            raise ValueError(f"is {name}, which cannot hold {arg}")
        return int(arg)

    if ctype is None or dtype.is_floating_point:
        return real if ctype else unsupported, ctype
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return integer, ctype
