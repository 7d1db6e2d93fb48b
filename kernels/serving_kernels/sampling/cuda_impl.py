"""`sample` in CUDA C++: the launcher of summarize.cu and draw.cu."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..runtime.cuda import Defines, pack_width, shipped_kernel
from ..runtime.sizes import cdiv, next_power_of_2
from ._layout import CAPACITY, CHUNK, SHORT_K, needed_methods, pointers_and_numbers

_SUMMARIZE = shipped_kernel("sampling/summarize.cu", "summarize_chunks")
_DRAW = shipped_kernel("sampling/draw.cu", "draw_tokens")


def untuned(case: Mapping[str, Any]) -> dict[str, int]:
    """An SM has registers for one large block of the second kernel. With more rows than SMs, smaller ones all fit."""
    return {"DRAW_THREADS": 256} if case["rows"] > 128 else {}


def sample(
    logits: Tensor,
    bitmask: Tensor | None,
    vocab_size: int,
    seeds: int | Tensor,
    positions: int | Tensor,
    temperature: float | Tensor,
    top_k: int | Tensor,
    top_p: float | Tensor,
    min_p: float | Tensor,
    *,
    THREADS: int = 128,
    LANES: int = 8,
    DRAW_THREADS: int = 512,
    PDL: bool = True,
) -> Tensor:
    """`THREADS` and `DRAW_THREADS` are the two kernels' block sizes, and `LANES` threads read one chunk."""
    rows, chunks = logits.shape[0], cdiv(vocab_size, CHUNK)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    if not (rows and vocab_size):
        return tokens.fill_(-1)
    lanes = min(max(LANES, 4), 16)
    # A small vocabulary cannot keep a large block busy.
    threads, draw_threads = (max(min(n, next_power_of_2(chunks * lanes)), 32) for n in (THREADS, DRAW_THREADS))
    defines: Defines = {
        "ELEMENT": logits.dtype,
        "WIDTH": pack_width(logits),
        "VOCAB": vocab_size,
        "MASKED": bitmask is not None,
        "CHUNK": CHUNK,
        "LANES": lanes,
        **_types(torch.float32, TEMPERATURE=temperature),
        **_types(torch.int32, TOP_K=top_k),
    }
    summaries = logits.new_empty((rows, chunks, 2), dtype=torch.int32)
    row_arguments = logits, bitmask, logits.stride(0), 0 if bitmask is None else bitmask.stride(0), summaries
    _SUMMARIZE.launch(
        rows * cdiv(chunks, threads // lanes), threads, *row_arguments,
        *pointers_and_numbers(temperature, absent=0.0), *pointers_and_numbers(top_k, absent=0),
        defines=defines | {"THREADS": threads}, dependent=PDL,
    )  # fmt: skip
    defines |= _types(torch.float32, TOP_P=top_p, MIN_P=min_p) | _types(torch.int64, SEED=seeds, POSITION=positions)
    defines |= needed_methods(vocab_size, temperature, top_k)
    _DRAW.launch(
        rows, draw_threads, *row_arguments, tokens,
        *pointers_and_numbers(temperature, top_p, min_p, absent=0.0),
        *pointers_and_numbers(top_k, seeds, positions, absent=0),
        defines=defines | {"THREADS": draw_threads, "SHORT_K": SHORT_K, "CAPACITY": CAPACITY}, dependent=PDL,
    )  # fmt: skip
    return tokens


def _types(usual: torch.dtype, **values: float | Tensor) -> Defines:
    """A number comes with a null pointer of the usual type, so that numbers and tensors share one compiled kernel."""
    return {name: value.dtype if isinstance(value, Tensor) else usual for name, value in values.items()}
