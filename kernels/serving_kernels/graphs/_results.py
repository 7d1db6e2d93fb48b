"""Find which of a function's results have a row for each token, and so must have their padding rows removed."""

from collections.abc import Mapping
from typing import Any

import torch

from ..runtime.torch_private import keystr, tree_flatten_with_path, tree_structure


def batched_leaves(results: Mapping[int, Any], device: torch.device) -> list[bool]:
    """`results` maps each size to its result. One size is not enough: there may be as many experts as tokens."""
    (first_size, first), *others = results.items()
    for size, result in others:
        if tree_structure(result) != tree_structure(first):
            raise ValueError(f"the result is nested in one way at {first_size} rows and in another at {size}")
    answers = []
    for versions in zip(*(tree_flatten_with_path(result)[0] for result in results.values()), strict=True):
        leaves = {size: leaf for size, (_, leaf) in zip(results, versions, strict=True)}
        answers.append(_is_batched(f"result{keystr(versions[0][0])}", leaves, device))
    return answers


def _is_batched(name: str, leaves: dict[int, Any], device: torch.device) -> bool:
    if all(leaf is None for leaf in leaves.values()):
        return False
    for leaf in leaves.values():
        if not isinstance(leaf, torch.Tensor):
            raise TypeError(
                f"{name} is {type(leaf).__name__}, which a replay would not update; "
                "return tensors, alone or in tuples, lists and dicts"
            )
        if leaf.device != device:
            raise ValueError(f"{name} is on {leaf.device} but must be on {device}, as the inputs are")
    if all(leaf.shape[:1] == (size,) for size, leaf in leaves.items()):
        if len({leaf.shape[1:] for leaf in leaves.values()}) == 1:
            return True
    elif len({leaf.shape for leaf in leaves.values()}) == 1:
        return False
    shapes = " and ".join(f"{list(leaf.shape)} at {size} rows" for size, leaf in list(leaves.items())[:2])
    raise ValueError(f"{name} has shape {shapes}, but must have a row for each token, or else one shape at every size")
