"""The engines' contracts, one row at a time in Python's own floats, and what the tests of this folder share."""

import dataclasses
import itertools
import math

import pytest
import torch

# The smallest gap between ranking keys, so that fp32 arithmetic makes the same choices.
_CLEAR_MARGIN = 2e-5


@dataclasses.dataclass
class PadRows:
    """What SGLang passes as `dp_pad_rows`."""

    real_rows: torch.Tensor
    masked: bool = False


def real(module):
    return pytest.importorskip(module, reason=f"compares with the real {module}, which is not installed")


def _scores(logits, scoring, cap, logit_bias):
    if cap:
        logits = [cap * math.tanh(x / cap) for x in logits]
    if logit_bias is not None:
        logits = [x + a for x, a in zip(logits, logit_bias.tolist(), strict=True)]
    if scoring == "softmax":
        total = sum(map(math.exp, logits))
        return [math.exp(x) / total for x in logits]
    if scoring == "sigmoid":
        return [1 / (1 + math.exp(-x)) for x in logits]
    return [math.sqrt(math.log1p(math.exp(x))) for x in logits]


def _best(keys, count):
    """The positions of the largest keys, and the smallest gap that decided them."""
    order = sorted(keys, key=lambda position: -keys[position])
    gaps = [keys[a] - keys[b] for a, b in itertools.pairwise(order[: count + 1])]
    return order[:count], min(gaps, default=math.inf)


def _route_row(logits, k, scoring, cap=0, logit_bias=None, bias=None, groups=1, kept=1, epsilon=None, scale=1):
    """`epsilon` is None for no renormalising."""
    scores = _scores(logits, scoring, cap, logit_bias)
    keys = scores if bias is None else [s + b for s, b in zip(scores, bias.tolist(), strict=True)]
    size, counted = len(keys) // groups, 1 if bias is None else 2
    group_keys = {g: sum(sorted(keys[g * size : (g + 1) * size])[-counted:]) for g in range(groups)}
    best_groups, group_margin = _best(group_keys, kept)
    ids, margin = _best({e: key for e, key in enumerate(keys) if e // size in best_groups}, k)
    divisor = 1 if epsilon is None else sum(scores[e] for e in ids) + epsilon
    return [scale * scores[e] / divisor for e in ids], ids, min(margin, group_margin)


def route(logits, k, scoring, **rule):
    weights, ids, _ = zip(*(_route_row(row, k, scoring, **rule) for row in logits.tolist()), strict=True)
    return torch.tensor(weights, dtype=torch.float32), torch.tensor(ids, dtype=torch.int32)


def clear_logits(tokens, experts, k, scoring, dtype=torch.float32, device="cpu", **rule):
    """Random rows with no near-ties under that rule."""
    candidates = ((2 * torch.randn(experts)).to(dtype) for _ in range(100 * tokens))
    clear = (row for row in candidates if _route_row(row.tolist(), k, scoring, **rule)[2] > _CLEAR_MARGIN)
    return torch.stack([next(clear) for _ in range(tokens)]).to(device)


def assert_same_routing(found, expected):
    """Engines promise no order of columns."""
    results = []
    for weights, ids in (found, expected):
        ids, order = ids.cpu().sort(stable=True)
        results.append({"ids": ids, "weights": weights.cpu().gather(1, order)})
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)


def align(ids, buckets, block_size, length):
    """The slots of each of `buckets` in turn, the blocks' buckets, and the count. Tails are padding and -1."""
    ids, slots, blocks = ids.flatten().tolist(), [], []
    for bucket in buckets:
        members = [slot for slot, expert in enumerate(ids) if expert == bucket]
        while len(members) % block_size:
            members.append(len(ids))
        slots += members
        blocks += [bucket] * (len(members) // block_size)
    spare_blocks = math.ceil(length / block_size) - len(blocks)
    return [slots + [len(ids)] * (length - len(slots)), blocks + [-1] * spare_blocks, [len(slots)]]


def int32_lists(tensors):
    assert all(tensor.dtype == torch.int32 and tensor.is_contiguous() for tensor in tensors)
    return [tensor.tolist() for tensor in tensors]


def mask_inputs(rows, width, words, dtype=torch.float32, device="cpu", mask_rows=None):
    bitmask = torch.randint(-(2**31), 2**31, (mask_rows or rows, words), dtype=torch.int32)
    return torch.randn(rows, width).to(device, dtype), bitmask.to(device)


def masked(logits, bitmask, rows):
    values, words = logits.tolist(), bitmask.tolist()
    for row, token in itertools.product(rows, range(min(logits.shape[1], 32 * bitmask.shape[1]))):
        if not words[row][token // 32] >> token % 32 & 1:
            values[row][token] = -math.inf
    return values
