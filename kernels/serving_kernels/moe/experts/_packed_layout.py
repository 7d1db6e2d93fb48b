"""The one layout in which 4-bit weights are kept, whichever checkpoint they came from.

A matrix [rows, depth] is up to three int32 tensors.

The codes are [rows, depth / 8]. Each run of 32 terms is four words, and term 8j + 2c + h of the run is in word c, at
bit 16h + 4j. These eight terms are the ones that a tensor core takes from one thread, so no thread needs another's
word. One shift and one mask put two neighbouring terms into the two halves of a register.

The scales and the zero points are [words, rows], where a word holds those of consecutive groups of one row, the first
in its lowest bits. They are words because an asynchronous copy moves at least four bytes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

RUN = 32
GROUP_SIZES = (32, 64, 128)
SYMMETRIC_ZERO = 8
INT4, MXFP4 = PACKED_FORMATS = ("int4", "mxfp4")  # as a tuned table names them
# The values of `Experts.packing`, and the type of their scales. MXFP4's are exponents with a bias of 127.
SCALE_DTYPES = {"int4_bf16": torch.bfloat16, "int4_fp16": torch.float16, "int4_fp32": torch.float32, MXFP4: torch.uint8}

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def nibbles(packed: Tensor) -> Tensor:
    """The 4-bit fields along the last dimension, lowest first, as uint8."""
    pairs = _reinterpreted(packed, torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def pack_codes(codes: Tensor) -> Tensor:
    runs = codes.unflatten(1, (-1, 2, 2, 8))  # j // 2, j % 2, 2c + h
    return (runs[:, :, :, 0] | runs[:, :, :, 1] << 4).mT.flatten(1).view(torch.int32)


def pack_scales(scales: Tensor) -> Tensor:
    """Pack [rows, groups] of any type."""
    data = _reinterpreted(scales, torch.uint8)
    return _reinterpreted(F.pad(data, (0, -data.shape[1] % 4)), torch.int32).T


def pack_zeros(zeros: Tensor) -> Tensor:
    zeros = F.pad(zeros, (0, zeros.shape[1] % 2))
    return pack_scales(zeros[:, 0::2] | zeros[:, 1::2] << 4)


def unpack_codes(words: Tensor) -> Tensor:
    """The codes [..., rows, depth], as uint8."""
    return nibbles(words).unflatten(-1, (-1, 8, 4)).mT.flatten(-3)


def unpack_scales(words: Tensor, packing: str, groups: int) -> Tensor:
    """The scales [..., rows, groups], in their own type."""
    return _reinterpreted(words.mT, SCALE_DTYPES[packing])[..., :groups]


def unpack_matrix(words: Tensor, scales: Tensor, zeros: Tensor | None, packing: str, group_size: int) -> Tensor:
    """One matrix [rows, depth] in fp32."""
    codes = unpack_codes(words).unflatten(1, (-1, group_size))
    groups = codes.shape[1]
    factors = unpack_scales(scales, packing, groups)[:, :, None]
    if packing == MXFP4:
        magnitudes = torch.tensor(_E2M1, dtype=torch.float32, device=words.device)
        values = torch.cat((magnitudes, -magnitudes))[codes.int()]
        factors = (factors.int() << 23).clamp(min=1 << 22).view(torch.float32)  # 2^-127 is subnormal
    else:
        values = codes.int() - (SYMMETRIC_ZERO if zeros is None else nibbles(zeros.T)[:, :groups, None])
    return (values * factors.float()).flatten(1)


def _reinterpreted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Unlike `view`, this takes any strides."""
    return tensor.contiguous().view(-1).view(dtype).view(*tensor.shape[:-1], -1)
