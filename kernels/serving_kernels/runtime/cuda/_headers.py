"""The headers that ordinary CUDA C++ expects. NVRTC comes with none, not even C's standard ones."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_INTEGERS = {"8": "char", "16": "short", "32": "int", "64": "long long"}
_TYPES = {
    **{f"int{bits}_t": f"signed {name}" for bits, name in _INTEGERS.items()},
    **{f"uint{bits}_t": f"unsigned {name}" for bits, name in _INTEGERS.items()},
    **{"intptr_t": "long long", "uintptr_t": "unsigned long long"},
}
_MACROS = {"INFINITY": "__builtin_bit_cast(float, 0x7f800000)", "NAN": "__builtin_bit_cast(float, 0x7fc00000)"}
_MACROS["HUGE_VALF"] = _MACROS["INFINITY"]
_SHORT_NAMES = {"uint": "unsigned int", "ushort": "unsigned short", "ulong": "unsigned long"}
_CONSTANTS = {
    **{"E": "2.7182818284590452354", "LOG2E": "1.4426950408889634074", "LOG10E": "0.43429448190325182765"},
    **{"LN2": "0.69314718055994530942", "LN10": "2.30258509299404568402", "PI": "3.14159265358979323846"},
    **{"PI_2": "(M_PI / 2)", "PI_4": "(M_PI / 4)", "1_PI": "(1 / M_PI)", "2_PI": "(2 / M_PI)"},
    **{"2_SQRTPI": "1.12837916709551257390", "SQRT2": "1.41421356237309504880", "SQRT1_2": "(M_SQRT2 / 2)"},
}


def _defaults(macros: dict[str, str]) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in macros.items())


def _from_libcudacxx(name: str, extra: str = "") -> str:
    includes = f"#include <cuda/std/cstddef>\n#include <cuda/std/{name}>"  # some hold only macros, and no namespace
    return f"#pragma once\n{includes}\nnamespace std {{ using namespace ::cuda::std; }}\n{extra}"


# libcu++ is the standard library for device code. C's math functions, printf and assert are built into NVRTC.
_MATH = _defaults(_MACROS | {f"M_{name}": value for name, value in _CONSTANTS.items()})
_STDINT = _from_libcudacxx("cstdint", "".join(f"using ::cuda::std::{name};\n" for name in _TYPES))
STANDARD = {
    **{name: _from_libcudacxx(name) for name in ("limits", "type_traits", "utility", "cstddef", "cfloat", "climits")},
    **{name: _from_libcudacxx(name) for name in ("algorithm", "array", "tuple")},
    **{"float.h": _from_libcudacxx("cfloat"), "limits.h": _from_libcudacxx("climits")},
    **{"stdint.h": _STDINT, "cstdint": _STDINT, "math.h": _MATH, "cmath": _from_libcudacxx("cmath", _MATH)},
    **dict.fromkeys(["cstdio", "cstdlib", "cstring"], _from_libcudacxx("cstddef")),
    **dict.fromkeys(["stddef.h", "stdio.h", "stdlib.h", "string.h", "assert.h", "cassert"], ""),
}


def prelude(texts: Iterable[str], macros: Iterable[str]) -> str:
    """What nvcc declares without an #include, such as `int64_t`, unless the source declares the name itself."""
    text = re.sub(r"(?s)//[^\n]*|/\*.*?\*/", " ", "\n".join([*texts, *(f"#define {macro}" for macro in macros)]))
    if re.search(r"#\s*include\s*[<\"](stdint\.h|cstdint)", text):
        text = re.sub(r"\bu?int\w+_t\b", "", text)

    def is_needed(name: str) -> bool:
        declared = rf"typedef[^;]*\b{name}\s*;|using\s+[\w:]*\b{name}\b|#\s*define\s+{name}\b|float\s+{name}\b"
        return bool(re.search(rf"\b{name}\b", text)) and not re.search(declared, text)

    types = "".join(f"typedef {kind} {name};\n" for name, kind in (_TYPES | _SHORT_NAMES).items() if is_needed(name))
    return types + _defaults({name: value for name, value in _MACROS.items() if is_needed(name)})


def options_for(source: str) -> list[str]:
    """The driver's header declares host functions, which NVRTC accepts only by taking them for device functions."""
    return ["-default-device"] if re.search(r"#\s*include\s*[<\"]cuda\.h[>\"]", source) else []


@functools.cache
def toolkit_dir() -> Path:
    """Triton is always installed and ships the toolkit's headers, so every machine uses the same ones."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("CUDA's headers come with Triton: pip install triton", name="triton")
    return Path(spec.origin).parent / "backends" / "nvidia" / "include"


@functools.cache
def library_dirs() -> list[Path]:
    """The toolkit's headers, then libcu++ and CUB. Subfolders are listed because their headers include each other."""
    toolkit = [toolkit_dir() / name for name in ("", "crt", "cooperative_groups", "cooperative_groups/details")]
    cccl = [Path(str(each.locate_file("nvidia/cu13/include/cccl"))) for each in _cccl()]
    return [*toolkit, *cccl]


def _cccl() -> list[importlib.metadata.Distribution]:
    return list(importlib.metadata.distributions(name="nvidia-cuda-cccl"))[:1]


def versions() -> str:
    toolkit = re.search(rb"#define CUDA_VERSION (\d+)", (toolkit_dir() / "cuda.h").read_bytes())
    return f"headers {toolkit[1].decode() if toolkit else 'unknown'}, CCCL {[each.version for each in _cccl()]}"


def user_dirs(options: Sequence[str]) -> list[Path]:
    """The folders that `-I` options name."""
    matches = (re.fullmatch(r"(?:-I|--?include-path=)(.*)", option) for option in options)
    folders = [Path(match[1].strip()) for match in matches if match]
    for folder in folders:
        if not folder.is_dir():
            raise ValueError(f"-I names {folder}, which is not a folder")
    return folders


def included_files(texts: Iterable[str], folders: list[Path]) -> str:
    """A hash of the files that the texts include from `folders`, directly or not. It is empty if there are none."""
    found: dict[Path, str] = {}
    pending = [(text, folders) for text in texts] if folders else []
    while pending:
        text, places = pending.pop()
        for name in re.findall(r'(?m)^\s*#\s*include\s*["<]([^">]+)', text):
            for path in ((place / name).resolve() for place in places):
                if path not in found and path.is_file():
                    found[path] = path.read_text(encoding="utf-8", errors="replace")
                    pending.append((found[path], [path.parent, *folders]))
    return hashlib.sha256("\0".join(found.values()).encode()).hexdigest() if found else ""
