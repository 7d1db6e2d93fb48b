"""A CUDA kernel's parameter types, and Python arguments converted to them.

The driver copies raw bytes, so an int passed for a float, or bf16 for `float*`, would run and give
garbage. The compiler knows the types: a template spells them as characters in a symbol's name.
"""

import ctypes
import numbers
import re
from typing import Any

import torch

# C type: its code, the dtype that a pointer to it takes, and the ctypes type of a value of it.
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

_CODES = "\n".join(
    f"template <> struct code<{name}> {{ enum {{ kind = '=', value = '{code}' }}; }};"
    for name, (code, _, _) in _TYPES.items()
)
PROBE = f"""
struct __half;
struct __nv_bfloat16;
namespace sk_probe {{
template <class T> struct code {{ enum {{ kind = '=', value = '?' }}; }};
{_CODES}
template <class T> struct code<const T> : code<T> {{}};
template <class T> struct code<T*> {{ enum {{ kind = '*', value = code<T>::value }}; }};
template <int... C> struct list {{}};
template <class... A> __device__ list<(code<A>::kind * 256 + code<A>::value)...> describe(void (*)(A...));
template <class L> __device__ char signature;
}}
"""


def probe_expression(entry: str) -> str:
    return f"&sk_probe::signature<decltype(sk_probe::describe(&{entry}))>"


def parameter_codes(mangled_probe: str) -> tuple[str, ...]:
    """Two characters a parameter: '*f' is `float*`, '=i' is `int`, '*?' any other pointer."""
    return tuple(int(number).to_bytes(2).decode() for number in re.findall(r"Li(\d+)E", mangled_probe))


def convert(entry: str, parameters: tuple[str, ...], args: tuple[Any, ...]) -> tuple[tuple, tuple]:
    """The values and ctypes types that the driver takes."""
    if len(args) != len(parameters):
        raise TypeError(f"{entry} takes {len(parameters)} arguments but got {len(args)}")
    values, types = [], []
    for position, (code, arg) in enumerate(zip(parameters, args, strict=True), start=1):
        try:
            value, ctype = (_pointer if code[0] == "*" else _scalar)(code[1], arg)
        except (TypeError, ValueError) as error:
            raise type(error)(f"argument {position} of {entry} {error}") from None
        values.append(value)
        types.append(ctype)
    return tuple(values), tuple(types)


def _pointer(code: str, arg: Any) -> tuple[int, Any]:
    if arg is None:
        return 0, ctypes.c_void_p
    if not isinstance(arg, torch.Tensor):
        raise TypeError(f"is a pointer and needs a tensor or None, but got {type(arg).__name__}")
    if code in _BY_CODE:
        name, dtype, _ = _BY_CODE[code]
        # Bit masks are signed in torch and unsigned in C, so integers need only agree in width.
        same_integers = not (dtype.is_floating_point or arg.is_floating_point())
        if arg.dtype != dtype and not (same_integers and arg.itemsize == dtype.itemsize):
            raise TypeError(f"is {name}* but the tensor is {arg.dtype}")
    return arg.data_ptr(), ctypes.c_void_p


def _scalar(code: str, arg: Any) -> tuple[int | float, Any]:
    if code not in _BY_CODE or _BY_CODE[code][2] is None:
        raise TypeError("has a type that Python cannot pass: use pointers, integers, float, double or bool")
    name, dtype, ctype = _BY_CODE[code]
    if dtype.is_floating_point and isinstance(arg, (float, numbers.Real)):
        return float(arg), ctype
    if not isinstance(arg, (int, numbers.Integral)):
        raise TypeError(f"is {name} but got {type(arg).__name__}")
    if ctype(arg).value != arg:
        raise ValueError(f"is {name}, which cannot hold {arg}")
    return int(arg), ctype
