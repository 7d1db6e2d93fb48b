"""`sample`: its cases, its distribution, its config spaces and its peers, FlashInfer and vLLM."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import serving_kernels as sk
from serving_kernels import sampling
from serving_kernels.sampling import cuda_impl, reference, triton_impl

from ..declaring import Unsupported, grid, op
from . import apply_bitmask as masking
from ._producers import same_logits

_OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_FILTERS = {"top_k+top_p": _OFF | {"top_k": 50, "top_p": 0.9}, "top_p": _OFF | {"top_p": 0.9}, "none": _OFF}
# The requests that share a batch under filters="mixed", in the order of `_OFF`. They take every path of the kernels.
_REQUESTS = [(0.7, 20, 0.8, 0.02), (1.0, 0, 0.7, 0.0), (1.5, 200, 0.95, 0.0), (0.0, 0, 1.0, 0.0), (1.0, -1, 1.0, 0.1)]
_SPREADS = {"peaked": 3.0, "flat": 0.1, "tied": 1.0, "non-finite": 3.0}
_ROUNDING = 1e-5  # how far fp32 may move the mass at which a filter cuts
_UNSEEN_MASS = 1e-4  # a check takes too few draws to see this much


def inputs(
    rows: int,
    dtype: torch.dtype = torch.float32,
    vocab: int = 151936,
    filters: str = "top_k+top_p",
    masks: str = "none",
    values: str = "peaked",
    padding: int = 0,
) -> dict[str, Any]:
    """`filters="mixed"` gives each row parameters of its own. `padding` puts large logits past the vocabulary."""
    for name, value, known in (
        ("filters", filters, [*_FILTERS, "mixed"]),
        ("masks", masks, ["none", "json", "random"]),
        ("values", values, list(_SPREADS)),
    ):
        if value not in known:
            raise ValueError(f"{name} is {value!r} but must be {' or '.join(map(repr, known))}")
    made = masking.inputs(rows, torch.float32, vocab, "random" if masks == "none" else masks, padding)
    logits = (made["logits"] * _SPREADS[values]).to(dtype)
    logits[:, vocab:] = 99
    if values == "tied":
        logits.round_()
    elif values == "non-finite":
        logits[:, 5::7], logits[:, 3::5], logits[1::3, 8::50], logits[2::3] = math.nan, -math.inf, math.inf, math.nan
    return {
        "logits": logits,
        "bitmask": None if masks == "none" else made["bitmask"],
        "vocab_size": vocab,
        **reseed(logits),
        "positions": torch.randint(2**15, (rows,)),
        **(_mixed_requests(rows) if filters == "mixed" else _FILTERS[filters]),
    }


def _mixed_requests(rows: int) -> dict[str, Tensor]:
    requests = [_REQUESTS[row % len(_REQUESTS)] for row in range(rows)]
    return {
        name: torch.tensor([each[i] for each in requests], dtype=torch.int32 if name == "top_k" else torch.float32)
        for i, name in enumerate(_OFF)
    }


def reseed(logits: Tensor, **_: Any) -> dict[str, Tensor]:
    return {"seeds": torch.randint(-(2**63), 2**63 - 1, (len(logits),))}


def distribution(seeds: Any, positions: Any, top_p: Any, min_p: Any, **rest: Any) -> tuple[Tensor, Tensor]:
    """The probabilities with every token that rounding could keep, and the rows in which such tokens have real mass."""
    top_p, min_p = (each.float() if isinstance(each, Tensor) else each for each in (top_p, min_p))
    lenient, strict = (
        reference.probabilities(top_p=top_p + shift, min_p=min_p * (1 - shift), **rest)
        for shift in (_ROUNDING, -_ROUNDING)
    )
    return lenient, lenient.where(strict == 0, 0).sum(1) > _UNSEEN_MASS


def nbytes(logits: Tensor, bitmask: Tensor | None, vocab_size: int, **_: Any) -> int:
    """The mask and the allowed logits are read."""
    if bitmask is None:
        return len(logits) * vocab_size * logits.itemsize
    allowed = reference.masked_logits(torch.zeros_like(logits), bitmask, vocab_size) == 0
    return bitmask.nbytes + int(allowed.sum()) * logits.itemsize


def _require_plain(logits: Tensor, vocab_size: int, **filters: Any) -> None:
    """The peers are timed as an engine calls them for a batch whose requests all have the same settings."""
    if any(isinstance(value, Tensor) for value in filters.values()) or filters["temperature"] != 1 or filters["min_p"]:
        raise Unsupported("it is set up for one top-k and one top-p, at temperature 1")
    if vocab_size < logits.shape[1] or not logits.numel():
        raise Unsupported("it takes no padded or empty logits")


def eager(
    logits: Tensor, bitmask: Tensor | None, vocab_size: int, seeds: Any, positions: Any, **filters: Any
) -> Tensor:
    """Top-k, softmax, cumulative sum and an exponential race, with torch's own generator."""
    _require_plain(logits, vocab_size, **filters)
    scores, tokens = reference.masked_logits(logits, bitmask, vocab_size), None
    if filters["top_k"] > 0:
        scores, tokens = scores.topk(min(filters["top_k"], vocab_size))
    elif filters["top_p"] < 1:
        scores, tokens = scores.sort(descending=True)
    weights = scores.softmax(1)
    if filters["top_p"] < 1:
        weights = weights.masked_fill(weights.cumsum(1) - weights >= filters["top_p"], 0)
    place = (weights / torch.empty_like(weights).exponential_()).argmax(1, keepdim=True)
    return (place if tokens is None else tokens.gather(1, place))[:, 0]


_ROWS = [1, 8, 64, 256]

sample = op(
    inputs=inputs,
    cases=[
        *grid(dtype=[torch.float32, torch.bfloat16], filters=list(_FILTERS), rows=_ROWS),
        *grid(masks="json", rows=_ROWS),
    ],
    checks=[
        {"rows": 0, "vocab": 40},
        {"rows": 3, "vocab": 250, "filters": "mixed", "masks": "random", "values": "non-finite", "padding": 6},
        {"rows": 15, "vocab": 50257, "filters": "mixed", "masks": "json", "values": "tied", "dtype": torch.bfloat16},
        {"rows": 10, "vocab": 151665, "filters": "mixed", "values": "flat", "padding": 271, "dtype": torch.float16},
        {"rows": 15, "vocab": 262144, "filters": "mixed", "masks": "random", "values": "non-finite"},
    ],
    distribution=distribution,
    reseed=reseed,
    nbytes=nbytes,
    eager=eager,
    producer=same_logits,
    contiguous="rows",
    table_case=sampling.table_case,
)(reference.sample)


@sample.impl
def auto(logits: Tensor, **arguments: Any) -> Tensor:
    return sk.sample(logits, **arguments)


sample.impl(
    triton_impl.sample,
    name="triton",
    configs=grid(BLOCK=1024, num_warps=2) + grid(BLOCK=4096, num_warps=4),
    DRAW_BLOCK=[4096, 8192],
)
sample.impl(cuda_impl.sample, name="cuda", THREADS=[128, 256], LANES=[4, 8], DRAW_THREADS=[256, 512, 1024])

# FlashInfer takes one seed for a batch. A count gives each call a new one without a launch.
_streams = itertools.count()


@functools.cache
def _filled(rows: int, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((rows,), value, dtype=dtype, device=device)


@functools.cache
def _row_numbers(rows: int, device: torch.device) -> Tensor:
    return torch.arange(rows, dtype=torch.int32, device=device)


def _on_a_copy(peer: Callable[..., Tensor], logits: Tensor, **arguments: Any) -> Tensor:
    """The peers overwrite the logits, and may return int32."""
    return peer(logits=logits.clone(), **arguments).long()


def _masked(logits: Tensor, bitmask: Tensor | None, vocab_size: int, **filters: Any) -> Tensor:
    """Neither sampler takes a mask, so xgrammar's kernel applies it first, as in vLLM."""
    _require_plain(logits, vocab_size, **filters)
    if not logits.is_cuda:
        raise Unsupported("it needs a GPU")
    if bitmask is not None:
        masking.apply_bitmask["xgrammar"].function(logits, bitmask, vocab_size, None)
    return logits


def _flashinfer(
    deterministic: bool, /, logits: Tensor, seeds: Any, positions: Any, top_k: int, top_p: float, **rest: Any
) -> Tensor:
    from flashinfer import sampling

    logits = _masked(logits, top_k=top_k, top_p=top_p, **rest)
    options = {"seed": next(_streams), "offset": 0, "deterministic": deterministic}
    if top_k > 0:  # a k that is a number takes its fast path
        return sampling.top_k_top_p_sampling_from_logits(logits, top_k, top_p, **options)
    if top_p < 1:  # its own softmax is faster than torch's
        return sampling.top_p_sampling_from_probs(sampling.softmax(logits), top_p, **options)
    return sampling.sampling_from_logits(logits, **options)


# Its default, like our sampler, breaks ties the same way in every run. That is slow on logits of bf16's precision.
for _name, _is_deterministic in (("flashinfer", True), ("flashinfer, not deterministic", False)):
    _peer = functools.partial(_flashinfer, _is_deterministic)
    sample.peer(_peer, name=_name, requires="flashinfer.sampling", adapter=_on_a_copy)


@sample.peer(requires="vllm.v1.worker.gpu.sample.gumbel", adapter=_on_a_copy)
def vllm(logits: Tensor, seeds: Any, positions: Any, top_k: int, top_p: float, **rest: Any) -> Tensor:
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    logits, rows, device = _masked(logits, top_k=top_k, top_p=top_p, **rest), len(logits), logits.device
    if not (isinstance(seeds, Tensor) and isinstance(positions, Tensor)):
        raise Unsupported("it takes seeds and positions as tensors")
    ks = _filled(rows, top_k, torch.int32, device) if top_k > 0 else None
    ps = _filled(rows, top_p, torch.float32, device) if top_p < 1 else None
    requests, temperatures = _row_numbers(rows, device), _filled(rows, 1.0, torch.float32, device)
    kept = logits if ks is None and ps is None else apply_top_k_top_p_triton(logits.float(), ks, ps)
    return gumbel_sample(kept, requests, temperatures, seeds, positions, apply_temperature=False, is_drafting=False)
