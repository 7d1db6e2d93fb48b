"""The specification of `unpack_tokens`."""

import torch
from torch import Tensor

from ...moe.experts.reference import dequantize


def unpack_tokens(values: Tensor, scales: Tensor, ids: Tensor, hidden: Tensor) -> None:
    hidden.copy_(torch.where((ids >= 0).any(1, keepdim=True), dequantize(values, scales), hidden))
