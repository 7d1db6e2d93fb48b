"""Read a plain safetensors file of tensors that were saved from a real run."""

import os

import torch

from ..recorded_calls import with_saved as with_saved


def load_tensors(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        saved = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file: {error}") from None
    if not saved:
        raise ValueError(f"{path} holds no tensors")
    return saved
