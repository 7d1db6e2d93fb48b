"""Fill bins that have equal numbers of slots with weighted items, so that the heaviest bin is light.

The bins are ranks and the items experts, or they are nodes and groups. `held` [bins, slots] is the item in each slot.
An item may have a copy in each of several bins, and its copies share its weight equally.
"""

import heapq
from collections.abc import Iterator

import numpy as np

EMPTY = -1


def loads(weights: np.ndarray, held: np.ndarray) -> np.ndarray:
    return (weights / np.bincount(held.ravel()))[held].sum(-1)


def place(weights: np.ndarray, kept: np.ndarray, enough: float, recount: bool = False) -> np.ndarray:
    """Complete `kept`, which may have empty slots, and improve it until no bin is heavier than `enough`, if possible.

    With `recount`, the number of each item's copies is chosen without regard to those in `kept`.
    """
    bins, slots = kept.shape
    if slots >= len(weights):  # every bin has room for every item, and so they can all be alike
        return np.tile(np.arange(slots) % len(weights), (bins, 1))
    held = _without_repeats(kept)
    present = np.bincount(held[held != EMPTY], minlength=len(weights))
    counts = _count_copies(weights, np.ones_like(present) if recount else present.clip(min=1), bins, held.size)
    plans = [_arrange(weights, held, present, counts, enough)]
    if recount and (counts > 1).any() and loads(weights, plans[0]).max() > enough:
        plans += [_arrange(weights, held, present, other, enough) for other in _other_counts(weights, counts, bins)]
    return min(plans, key=lambda plan: loads(weights, plan).max())


def _other_counts(weights: np.ndarray, counts: np.ndarray, bins: int) -> Iterator[np.ndarray]:
    """Heavy copies of two items must meet in a bin if they are too many. Try fewer of them, or one item in all bins."""
    total, second, first = counts.sum(), *counts.argsort(kind="stable")[-2:]
    if counts[first] + counts[second] > bins:
        if total <= len(counts) * (bins // 2):
            yield _count_copies(weights, np.ones_like(counts), bins // 2, total)
        if total >= len(counts) + bins - 1:
            yield _count_copies(weights, np.where(np.arange(len(counts)) == first, bins, 1), bins, total)


def _arrange(
    weights: np.ndarray, held: np.ndarray, present: np.ndarray, counts: np.ndarray, enough: float
) -> np.ndarray:
    held, shares = held.copy(), weights / counts
    for item in np.flatnonzero(present > counts).tolist():
        _remove_copies(held, shares, item, present[item] - counts[item])
    held = _fill(held, shares, (counts - present).clip(min=0))
    _swap(held, shares, enough)
    return held


def _without_repeats(held: np.ndarray) -> np.ndarray:
    held = np.sort(held)
    held[:, 1:][held[:, 1:] == held[:, :-1]] = EMPTY
    return held


def _count_copies(weights: np.ndarray, counts: np.ndarray, most: int, total: int) -> np.ndarray:
    """Add or remove copies until there are `total`, with up to `most` of an item, keeping the heaviest copy light."""
    for _ in range(counts.sum() - total):
        counts[np.where(counts > 1, weights / (counts - 1).clip(min=1), np.inf).argmin()] -= 1
    shares = np.where(counts < most, weights / counts, -1)
    for _ in range(total - counts.sum()):
        item = shares.argmax()
        counts[item] += 1
        shares[item] = weights[item] / counts[item] if counts[item] < most else -1
    return counts


def _partial_loads(held: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return np.where(held == EMPTY, 0, shares[held]).sum(1)


def _remove_copies(held: np.ndarray, shares: np.ndarray, item: int, count: int) -> None:
    """Empty the item's slots in the lightest bins, since a heavier item will take their place."""
    holders, slots = np.nonzero(held == item)
    lightest = _partial_loads(held[holders], shares).argsort(kind="stable")[:count]
    held[holders[lightest], slots[lightest]] = EMPTY


def _fill(held: np.ndarray, shares: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Put the missing copies, heaviest first, each in the lightest bin that has room and no copy of its item."""
    slots, weights = held.shape[1], shares.tolist()
    bins = [[item for item in row if item != EMPTY] for row in held.tolist()]
    with_room = sorted(
        (load, i) for i, load in enumerate(_partial_loads(held, shares).tolist()) if len(bins[i]) < slots
    )
    order = np.argsort(-shares, kind="stable")
    for item in order.repeat(missing[order]).tolist():
        passed = []
        while with_room and item in bins[with_room[0][1]]:
            passed.append(heapq.heappop(with_room))
        load, index = heapq.heappop(with_room) if with_room else passed.pop(0)
        if item in bins[index]:  # all the bins with room hold the item, so a full one takes it and passes on another
            full = next(each for each in bins if item not in each)
            slot = next(slot for slot, other in enumerate(full) if other not in bins[index])
            full[slot], item = item, full[slot]
        bins[index].append(item)
        if len(bins[index]) < slots:
            passed.append((load + weights[item], index))
        for entry in passed:
            heapq.heappush(with_room, entry)
    return np.array(bins)


def _swap(held: np.ndarray, shares: np.ndarray, enough: float) -> None:
    """Make the exchange that most relieves the heaviest bin, for as long as one does and it is over `enough`."""
    weights = shares[held]
    totals = weights.sum(1)
    holds = np.zeros((len(held), len(shares)), bool)
    np.put_along_axis(holds, held, True, 1)
    while totals[heavy := totals.argmax()] > enough:
        # [its slot, other bin, other slot]: the weight that moves, and how much lighter the heavier of the two gets.
        moved = weights[heavy][:, None, None] - weights
        relief = np.minimum(moved, (totals[heavy] - totals)[:, None] - moved)
        relief[holds[:, held[heavy]].T] = 0
        relief[:, holds[heavy][held]] = 0
        slot, other, other_slot = best = np.unravel_index(relief.argmax(), relief.shape)
        if relief[best] <= 1e-9 * totals[heavy]:  # no more than rounding
            return
        ours, theirs = held[heavy, slot], held[other, other_slot]
        for index, place, old, new in ((heavy, slot, ours, theirs), (other, other_slot, theirs, ours)):
            held[index, place], weights[index, place] = new, shares[new]
            holds[index, old], holds[index, new] = False, True
            totals[index] = weights[index].sum()


def best_matching(scores: np.ndarray) -> np.ndarray:
    """A different column for each row, with the largest total score."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and needed only with a previous placement

    return linear_sum_assignment(scores, maximize=True)[1]


def closest_order(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """The order of the bins of `new` that leaves the most items in the bin where `old` has them."""
    had = np.zeros((len(old), max(new.max(), old.max()) + 1), bool)
    np.put_along_axis(had, old, True, 1)
    return best_matching(had[:, new].sum(2))


def in_old_slots(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Reorder each bin of `new`, so that an item that stays in the bin also stays in its slot."""
    rows = []
    for arriving, before in zip(*(each.reshape(-1, new.shape[-1]).tolist() for each in (new, old)), strict=True):
        staying = [arriving.pop(arriving.index(item)) if item in arriving else EMPTY for item in before]
        rows.append([arriving.pop() if item == EMPTY else item for item in staying])
    return np.reshape(rows, new.shape)
