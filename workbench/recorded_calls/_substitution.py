"""Replace a case's generated tensors with ones from a real run."""

from typing import Any

import torch

from ..common import map_tensors, tensors_in
from ..declaring import Inputs, Op


def with_saved(op: Op, inputs: Inputs, saved: dict[str, torch.Tensor]) -> Inputs:
    """Substitute the saved tensors. The other arguments stay as generated, but outputs adapt their sizes and dtype."""
    generated = tensors_in(inputs)
    sizes: dict[Any, set[Any]] = {}  # maps each generated size or dtype to what the file has in its place
    for name, tensor in saved.items():
        if name not in generated:
            raise ValueError(f"the file has {name!r}, but the tensors of {op.name} are: {', '.join(generated)}")
        like = generated[name]
        if tensor.dim() != like.dim():
            raise ValueError(f"the file's {name} is {list(tensor.shape)} but the case's is {list(like.shape)}")
        for old, new in zip((like.dtype, *like.shape), (tensor.dtype, *tensor.shape), strict=True):
            sizes.setdefault(old, set()).add(new)

    def replace(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name in saved:
            return saved[name].to(tensor.device)
        options: list[set[Any]] = [sizes.get(old, {old}) for old in (tensor.dtype, *tensor.shape)]
        if options == [{old} for old in (tensor.dtype, *tensor.shape)]:
            return tensor
        if not op._writes(name) or any(len(option) > 1 for option in options):
            raise ValueError(f"the file lacks {name}, and the case's does not fit it: save that too, or name the case")
        dtype, *shape = (next(iter(option)) for option in options)
        return tensor.new_zeros(shape, dtype=dtype)

    return map_tensors(replace, inputs)
