"""The router's top-k selection, in Triton. Padding, and experts that are already selected, have the key NEVER."""

import triton
import triton.language as tl

from ...runtime.triton import LOWEST, NEVER, from_key, to_key

_NO_COLUMN = tl.constexpr(2**31 - 1)


@triton.jit
def _group_keys(members, TOP_TWO: tl.constexpr):
    best = tl.max(members, 2, keep_dims=True)
    if TOP_TWO:
        # A maximum that occurs twice is also the runner-up.
        is_best = members == best
        repeated = tl.sum(is_best.to(tl.int32), 2, keep_dims=True) > 1
        second = tl.where(repeated, best, tl.max(tl.where(is_best, NEVER, members), 2, keep_dims=True))
        total = from_key(best) + from_key(second)
        best = to_key(tl.where(total == total, total, -float("inf")))
    return best


@triton.jit
def drop_losing_groups(keys, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SPAN: tl.constexpr, TOP_TWO: tl.constexpr):
    """Each group of `keys` [rows, columns] takes up SPAN columns. Dropped experts get the key of -inf."""
    members = tl.reshape(keys, [keys.shape[0], keys.shape[1] // SPAN, SPAN])
    own = tl.reshape(tl.broadcast_to(_group_keys(members, TOP_TWO), members.shape), keys.shape)
    group = tl.arange(0, keys.shape[1])[None, :] // SPAN
    own = tl.where(group < GROUPS, own, NEVER)

    # A group is kept if fewer than TOP_GROUPS others beat it. These reductions are independent, so they overlap.
    beaten_by = tl.zeros(keys.shape, tl.int32)
    for other in tl.range(GROUPS, loop_unroll_factor=min(GROUPS, 16)):
        other_key = tl.max(tl.where(group == other, own, NEVER), 1, keep_dims=True)
        beaten_by += (other_key + (other < group).to(tl.int32) > own).to(tl.int32)
    return tl.where(beaten_by < TOP_GROUPS, keys, tl.minimum(keys, LOWEST))


@triton.jit
def largest(keys, TOP_K: tl.constexpr, SLOTS: tl.constexpr):
    """The TOP_K largest keys of each row and their columns, both [rows, SLOTS]. The lowest column wins a tie."""
    columns = tl.arange(0, keys.shape[1])[None, :]
    slots = tl.arange(0, SLOTS)[None, :]
    top_keys = tl.zeros([keys.shape[0], SLOTS], tl.int32)
    top_columns = tl.zeros([keys.shape[0], SLOTS], tl.int32)
    for slot in tl.static_range(TOP_K):
        best = tl.max(keys, 1, keep_dims=True)
        column = tl.min(tl.where(keys == best, columns, _NO_COLUMN), 1, keep_dims=True)
        keys = tl.where(columns == column, NEVER, keys)
        top_keys = tl.where(slots == slot, best, top_keys)
        top_columns = tl.where(slots == slot, column, top_columns)
    return top_keys, top_columns
