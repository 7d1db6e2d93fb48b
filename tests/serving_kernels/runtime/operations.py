"""Triton's operations one at a time, on ties, subnormals and non-finite values.

`python -m tests.serving_kernels.runtime.operations` records a GPU's results, for machines without one to compare with.
"""

import itertools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from serving_kernels import runtime
from tests.support import run_cell

RECORDING = Path(__file__).with_name("operations_on_gpu.npz")
SIZE = 256
DTYPES = {
    "fp64": torch.float64, "fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2,
    "i8": torch.int8, "u8": torch.uint8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64,
}  # fmt: skip
_SPECIAL = [
    *(0.0, 1.0, 0.5, 1.5, 2.5, 1.97, 31.5, 1.0625, 1.1875, 0.003, 7.9, 2**-9, 2**-10, 3 * 2**-10, 2**-17, 2**-25),
    *(1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 127.5, 200, 300, 448, 464, 465, 57344, 61440, 65504, 65520, 2**31, 1e20),
    *(1e-40, 2**-126, 3.4e38, math.inf),
]


class Operation(NamedTuple):
    """`expression` computes from the blocks x, y and z. `error` is the relative error allowed, for approximate ones."""

    expression: str
    source: str = "fp32"
    target: str = ""
    error: float = 0.0
    values: str = "special"

    @property
    def name(self):
        return f"{self.expression} {self.source}>{self.target or self.source} {self.values}"


def operands(operation):
    generator, dtype = np.random.default_rng(0), DTYPES[operation.source]
    if dtype.itemsize == 1:
        x = torch.arange(SIZE, dtype=torch.uint8).view(dtype)
    elif not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        edges = [0, 1, -1, 257, 2049, limits.max, limits.min + 1]
        x = torch.tensor([*edges, *generator.integers(limits.min, limits.max, SIZE - 7) >> np.arange(SIZE - 7) % 16])
    else:
        special = [*_SPECIAL, *(-value for value in _SPECIAL), math.nan] if operation.values == "special" else []
        x = torch.tensor([*special, *generator.normal(size=SIZE - len(special)) * 3], dtype=torch.float64)
    x = x.to(dtype)
    if operation.values == "small":
        x = (x.double().nan_to_num(0, 0, 0).round() % 9 - 4).to(dtype)
    x_bits = x.view(torch.uint8).view(SIZE, -1)
    others = (x_bits[generator.permutation(SIZE) if far else np.arange(SIZE) * 3 % 71] for far in (False, True))
    return x, *(bits.contiguous().view(dtype).flatten() for bits in others)


def run(operation, device):
    kernel = run_cell(f"""
        import triton
        import triton.language as tl
        from triton.language.extra import libdevice
        from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
        from triton.language.extra.libdevice import rsqrt

        @triton.jit
        def kernel(xs, ys, zs, out):
            gdc_wait()
            gdc_launch_dependents()
            i = tl.arange(0, {SIZE})
            x, y, z = tl.load(xs + i), tl.load(ys + i), tl.load(zs + i)
            X, Y = tl.reshape(x, [16, 16]), tl.reshape(y, [16, 16])
            result = {operation.expression}
            tl.store(out + tl.arange(0, result.numel), tl.reshape(result, [result.numel]))
    """)["kernel"]
    out = torch.zeros(SIZE, device=device).to(DTYPES[operation.target or operation.source])
    with runtime.interpret():
        kernel[(1,)](*(tensor.to(device) for tensor in operands(operation)), out, enable_fp_fusion=False)
    return out.cpu()


def _operations():
    floats, wide = ["fp32", "fp16", "bf16", "e4m3", "e5m2"], ["fp32", "fp16", "bf16"]
    pairs = [*itertools.permutations(floats, 2), *itertools.product(wide, ["i8", "u8", "i16", "i32", "i64", "fp64"])]
    pairs += [*itertools.product(["i8", "i32", "i64", "fp64"], wide), ("i64", "i8"), ("u8", "i32"), ("fp64", "i32")]
    yield from (Operation("x", source, target) for source, target in pairs if {source, target} != {"e4m3", "e5m2"})
    for target in ("fp16", "bf16"):
        yield Operation("x.to(out.dtype.element_ty, fp_downcast_rounding='rtz')", "fp32", target)
    exact = ["x + y", "x - y", "x * y", "-x", "tl.abs(x)", "tl.where(x > y, x, y)", "x * 0.1", "tl.fma(x, y, z)"]
    exact += [f"tl.{name}(x, y{nan})" for name in ("maximum", "minimum") for nan in ("", ", tl.PropagateNan.ALL")]
    exact += ["tl.clamp(x, -2.0, 2.0)", *(f"tl.{name}(X, 1)" for name in ("max", "min"))]
    yield from (Operation(expression, dtype) for expression in exact for dtype in wide)
    yield from (Operation(f"x {test} y", dtype, "i8") for test in ("<", ">=", "==", "!=") for dtype in wide)
    yield from (
        Operation(f"tl.{name}(X, 1)", dtype, "i32", values="small") for name in ("argmax", "argmin") for dtype in wide
    )
    yield from (Operation(f"tl.{e}") for e in ("floor(x)", "ceil(x)", "sqrt_rn(x)", "div_rn(x, y)"))
    yield from (Operation(e, error=1e-6) for e in ("x / y", "tl.fdiv(x, y)"))
    yield from (Operation(e, error=4e-6) for e in ("tl.sum(X, 1)", "tl.cumsum(X, 1)"))
    for name in ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "erf", "sigmoid"):
        yield Operation(f"tl.{name}(x)", error=1e-5)
    yield Operation("x % y", values="small")
    yield from (Operation(f"tl.{name}(X, 1)", dtype, values="small") for name in ("sum", "cumsum") for dtype in wide)
    integer = ["x + y", "x * y", "x // (y | 1)", "x % (y | 1)", "x >> (y & 7)", "x << (y & 7)", "~x", "tl.abs(x)"]
    integer += ["tl.sum(X, 1)", "tl.max(X, 1)", "tl.cumsum(X, 1)", "tl.xor_sum(X, 1)"]
    yield from (Operation(expression, dtype) for expression in integer for dtype in ("i8", "u8", "i32"))
    yield from (
        Operation(e, "i32") for e in ("tl.umulhi(x, y)", "libdevice.popc(x)", "libdevice.clz(x)", "libdevice.ffs(x)")
    )
    for dtype, options in [("fp32", ""), ("fp32", ", input_precision='ieee'"), ("fp16", ""), ("bf16", "")]:
        yield Operation(f"tl.dot(X, Y{options})", dtype, "fp32", 2e-5, "normal")
    for dtype, target in [("e4m3", "fp32"), ("e5m2", "fp32"), ("i8", "i32")]:
        wider = "tl.reshape(tl.join(x, y), [16, 32]), tl.reshape(tl.join(y, z), [32, 16])"
        yield Operation(f"tl.dot({wider})", dtype, target, values="small")
    yield from (
        Operation(f"libdevice.{name}(x)") for name in ("round", "rint", "nearbyint", "trunc", "floor", "saturatef")
    )
    yield from (Operation(f"libdevice.{name}(x, y)") for name in ("copysign", "fmod", "mul_rn", "add_rn", "div_rn"))
    yield from (Operation(f"libdevice.{name}(x)", "fp32", "i32") for name in ("isnan", "isinf", "signbit", "finitef"))
    yield from (Operation(f"libdevice.float2int_{mode}(x)", "fp32", "i32") for mode in ("rn", "rz", "rd", "ru"))
    yield from (Operation(f"libdevice.{name}(x)", "fp32", "i64") for name in ("llrint", "llround"))
    functions = "exp exp2 exp10 expm1 log log2 log10 log1p sqrt cbrt rcp_rn tanh sinh cosh sin cos tan asin acos atan"
    functions += " asinh acosh atanh erf erfc erfinv normcdf"
    yield from (Operation(f"libdevice.{name}(x)", error=1e-5) for name in functions.split())
    yield from (Operation(e, error=1e-5) for e in ("rsqrt(x)", "tl.extra.cuda.libdevice.tanh(x)"))
    yield from (Operation(f"libdevice.{name}(x, y)", error=1e-5) for name in ("pow", "atan2", "hypot"))
    yield from (Operation(f"libdevice.{name}(x)", "fp64", error=1e-12) for name in ("exp", "rsqrt", "tanh"))
    for call in ("expf(x)", "logf(x)", "log2f(x)", "sinf(x)", "cosf(x)", "dividef(x, y)", "powf(tl.abs(x), y)"):
        yield Operation(f"libdevice.fast_{call}", error=1e-4, values="normal")


OPERATIONS = list(_operations())


def _on_gpu(operation):
    return run(operation, "cuda").view(torch.uint8).numpy()


if __name__ == "__main__":
    import multiprocessing

    import triton

    with multiprocessing.get_context("spawn").Pool(6) as pool:
        results = dict(zip((each.name for each in OPERATIONS), pool.map(_on_gpu, OPERATIONS), strict=True))
    results["machine"] = np.array(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}")
    np.savez_compressed(RECORDING, **results)
