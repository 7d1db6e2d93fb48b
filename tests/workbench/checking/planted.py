"""Real Triton kernels with a switch for each planted bug. With BUG="" they are right."""

import itertools

import torch
import triton
import triton.language as tl

import serving_kernels as sk
import workbench as wb


def reduce_inputs(tokens, hidden, dtype=torch.bfloat16):
    x = torch.randn(tokens, 8, hidden).to(dtype)
    return {"x": x, "out": torch.empty(tokens, hidden, dtype=dtype), "scale": torch.rand(1) + 2}


@wb.op(inputs=reduce_inputs, writes=["out"], cases=[{"tokens": 4, "hidden": 65}])
def reduce(x, out, scale):
    out.copy_((x.to(torch.promote_types(x.dtype, scale.dtype)).sum(1)) * scale)


@triton.jit
def _reduce(x, out, scale, token_stride, slot_stride, out_stride, hidden, nonce, BUG: tl.constexpr):
    token = tl.program_id(0)
    columns = tl.program_id(1) * 32 + tl.arange(0, 32)
    inside = columns < hidden
    row = x + (0 if BUG == "first row only" else token) * token_stride
    if BUG == "assumes alignment":
        row = (row.to(tl.int64) // 4 * 4).to(x.dtype)
    target = out + token * out_stride + columns

    total = tl.zeros([32], tl.float32)
    if BUG == "adds to the output":
        total += tl.load(target, inside).to(tl.float32)
    for slot in tl.static_range(7 if BUG == "skips a slot" else 8):
        total += tl.load(row + slot * slot_stride + columns, inside).to(tl.float32)
        if BUG == "sums in bf16":
            total = total.to(tl.bfloat16).to(tl.float32)
    if BUG != "forgets the scale":
        total *= tl.load(scale)
    if BUG == "rounds twice":
        total = (total / 3).to(tl.bfloat16).to(tl.float32) * 3
    if BUG == "unrepeatable":
        total *= 1 + nonce % 2 * 1e-6
    if BUG == "changes its input":
        tl.store(row + columns, 0.0, inside & (token == 2))
    if BUG == "stores one too many":
        inside = columns <= hidden
    if BUG == "skips odd columns":
        inside = inside & (columns % 2 == 0)
    tl.store(target, total, inside)


_calls = itertools.count()


@reduce.impl
def reducer(x, out, scale, *, BUG=""):
    tokens, _, hidden = x.shape
    strides = [x.stride(0), x.stride(1), out.stride(0)]
    if BUG == "assumes contiguous":
        strides = [8 * hidden, hidden, hidden]
    if BUG == "mixes up strides":
        strides[1] = out.stride(0)
    blocks = hidden // 32 if BUG == "rounds the grid down" else triton.cdiv(hidden, 32)
    grid = (0 if BUG == "writes nothing" else tokens - (BUG == "drops the last row"), blocks)
    _reduce[grid](x, out, scale, *strides, hidden, next(_calls), BUG)


@triton.jit
def _ban(logits, bitmask, stride, mask_stride, width, BUG: tl.constexpr):
    columns = tl.program_id(1) * 2048 + tl.arange(0, 2048)
    inside = columns < width
    words = tl.load(bitmask + tl.program_id(0) * mask_stride + columns // 32, inside)
    banned = (words >> (31 - columns % 32 if BUG == "bit order" else columns % 32)) & 1 == 0
    if BUG == "sign bit":
        banned = (words & (1 << (columns % 32))) <= 0
    row = logits + tl.program_id(0) * stride + columns
    if BUG == "adds -inf":
        tl.store(row, tl.load(row, inside) - float("inf"), inside & banned)
    else:
        tl.store(row, -6e4 if BUG == "large, not infinite" else -float("inf"), inside & banned)


def _banner(logits, bitmask, vocab_size, indices, *, BUG=""):
    if logits.dim() == 1 or vocab_size > 32 * bitmask.shape[1]:
        raise wb.Unsupported("matrices only")
    if indices is not None:
        for row in range(len(logits)):
            copy = logits[row : row + 1].clone()
            _banner(copy, bitmask[row : row + 1], vocab_size, None, BUG=BUG)
            logits[row] = torch.where((indices == row).any(), copy[0], logits[row])
        return
    _ban[(len(logits), triton.cdiv(vocab_size, 2048))](
        logits, bitmask, logits.stride(0), bitmask.stride(0), vocab_size, BUG
    )
    if BUG != "keeps the tail":
        logits[:, vocab_size:] = -float("inf")


@triton.jit
def _top_k(logits, weights, ids, stride, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BUG: tl.constexpr):
    experts, slots = tl.arange(0, EXPERTS), tl.arange(0, TOP_K)
    values = tl.load(logits + tl.program_id(0) * stride + experts).to(tl.float32)
    if BUG != "ignores NaN":
        values = tl.where(values == values, values, -float("inf"))
    keys = values.to(tl.bfloat16).to(tl.float32) if BUG == "ranks in bf16" else values
    free = experts >= 0
    top, top_ids = tl.zeros([TOP_K], tl.float32), tl.zeros([TOP_K], tl.int32)
    for slot in tl.static_range(TOP_K):
        is_best = free & (keys == tl.max(tl.where(free, keys, -float("inf"))))
        pick = (
            tl.max(tl.where(is_best, experts, 0))
            if BUG == "higher id wins"
            else tl.min(tl.where(is_best, experts, EXPERTS))
        )
        top = tl.where(slots == slot, tl.sum(tl.where(experts == pick, values, 0.0)), top)
        top_ids = tl.where(slots == slot, pick, top_ids)
        free = free & (experts != pick)
    scores = tl.exp(top - tl.max(top))
    scores = scores / (tl.sum(scores) + (1e-3 if BUG == "large epsilon" else 0.0))
    tl.store(weights + tl.program_id(0) * TOP_K + slots, tl.where(scores == scores, scores, 0.0))
    tl.store(ids + tl.program_id(0) * TOP_K + slots, top_ids)


def _router(logits, bias, rule, post, *, BUG=""):
    weights = logits.new_empty((len(logits), rule.top_k), dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    _top_k[(len(logits),)](logits, weights, ids, logits.stride(0), logits.shape[1], rule.top_k, BUG)
    return sk.Routing(weights, ids, ids)


# Not through @impl, which would add them to the built-in ops for every other test.
banner = wb.Impl(wb.ops["apply_bitmask"], "banner", _banner)
router = wb.Impl(wb.ops["topk_route"], "router", _router)
