"""Count an op's floating-point operations, and measure how many a second this GPU can do."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch

from serving_kernels.tooling import int8_product, scaled_product

from ..common import is_out_of_memory, keep_gpu_busy, tensors_in
from ..declaring import Inputs, Op

# From the fastest to the slowest. On every GPU that has them, fp8 and int8 share one rate, and so do fp16 and bf16.
_ARITHMETIC = {
    "8-bit": (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8),
    "16-bit": (torch.bfloat16, torch.float16),
    "fp32": (torch.float32,),
    "fp64": (torch.float64,),
}


def count_flops(op: Op, inputs: Inputs) -> int:
    """The reference may change `inputs`."""
    if op.flops is not None:
        flops = op.flops(**inputs)
        flops = flops.item() if isinstance(flops, torch.Tensor) else flops
        if not isinstance(flops, numbers.Real) or not 0 <= float(flops) < math.inf:
            raise ValueError(f"the flops function of {op.name} returned {flops!r} but must return a number from 0 up")
        return round(float(flops))
    from torch.utils.flop_counter import FlopCounterMode  # slow to import

    # A reference that the counter cannot follow gets the count so far. Too low a count still gives a true floor.
    counter = FlopCounterMode(display=False, custom_mapping={int8_product: _product_flops})
    with contextlib.suppress(RuntimeError, AssertionError), counter:
        op.reference(**inputs)
    return counter.get_total_flops()


def _product_flops(a: torch.Size, b: torch.Size, **_: Any) -> int:
    return 2 * a.numel() * b[-1]


def arithmetic_of(op: Op, inputs: Inputs) -> str:
    """The fastest arithmetic that the op's matrices allow. A reference often widens them, so its own says nothing."""
    tensors = [t for path, t in tensors_in(inputs).items() if not op._is_scratch(path)]
    read = [t for path, t in tensors_in(inputs).items() if not (op._is_scratch(path) or op._writes(path))]
    for group in ([t for t in read if t.dim() > 1], tensors):
        for name, dtypes in _ARITHMETIC.items():
            if any(tensor.dtype in dtypes for tensor in group):
                return "tf32" if name == "fp32" and op.allow_tf32 else name
    return "fp32"


@functools.cache
def peak_tflops(arithmetic: str) -> float:
    """The best rate of cuBLAS on large products of random matrices, in bursts too short for the GPU to slow down."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32" if arithmetic == "tf32" else "ieee"
    try:
        # 8448 = 66 x 128 fills a GPU with 132 multiprocessors, and 8192 one with a power of two.
        return round(max(_tflops(arithmetic, rows, 8192, 4096) for rows in (4096, 8192, 8448)), 1)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def _tflops(arithmetic: str, rows: int, columns: int, depth: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for product in _products(arithmetic, *(torch.randn(n, depth, device="cuda") for n in (rows, columns))):
        try:
            for _ in range(5):
                keep_gpu_busy(microseconds=1000)
                product()
                start.record()
                product()
                end.record()
                end.synchronize()
                times.append(start.elapsed_time(end))
        except (RuntimeError, ValueError) as error:  # this GPU lacks that type
            if is_out_of_memory(error):  # without its fastest product, the peak would be too low
                raise
    if not times:
        raise RuntimeError(f"this GPU ran no {arithmetic} matrix product, so its peak cannot be measured")
    return 2 * rows * columns * depth / min(times) / 1e9


def _products(arithmetic: str, a: torch.Tensor, b: torch.Tensor) -> list[Callable[[], Any]]:
    if arithmetic != "8-bit":
        dtypes = _ARITHMETIC["fp32" if arithmetic == "tf32" else arithmetic]
        return [functools.partial(torch.mm, a.to(dtype), b.to(dtype).T) for dtype in dtypes]
    one, fp8 = torch.ones((), dtype=torch.float32, device="cuda"), torch.float8_e4m3fn
    options = {"out_dtype": torch.bfloat16, "use_fast_accum": True}
    return [
        functools.partial(scaled_product, a.to(fp8), b.to(fp8).T, one, one, **options),
        functools.partial(int8_product, (32 * a).to(torch.int8), (32 * b).to(torch.int8).T),
    ]
