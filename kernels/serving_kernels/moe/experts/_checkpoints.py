"""Read one 4-bit matrix as each checkpoint format stores it. What cannot be read exactly is refused."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime import arguments as check
from ._packed_layout import GROUP_SIZES, MXFP4, RUN, nibbles

# The nibble of an AWQ word that holds each of its eight columns.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_E8M0_NAN = 255


class Quantized(NamedTuple):
    """A matrix [rows, depth], with one uint8 for each code and each zero point."""

    codes: Tensor  # [rows, depth]
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None  # [rows, groups]


class Source:
    """The stored tensors of one matrix. `name` is what an error calls it, and each tensor is read onto `device`."""

    def __init__(self, name: str, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self.name, self.tensors, self._device = name, tensors, device

    def label(self, key: str) -> str:
        return f"{self.name}[{key!r}]"

    def shape(self, key: str, dims: int = 2) -> list[int]:
        shape = list(self.tensors[key].shape)
        if len(shape) != dims or not all(shape):
            raise ValueError(f"{self.label(key)} has shape {shape} but must have {dims} dimensions, and not be empty")
        return shape

    def read(self, key: str, dtypes: tuple[torch.dtype, ...], shape: list[int]) -> Tensor:
        tensor = self.tensors[key].detach().to(self._device).contiguous()
        check.tensor(self.label(key), tensor, dtypes, (len(shape),))
        check.shape(self.label(key), tensor, shape)
        return tensor

    def words(self, key: str, shape: list[int], axis: int) -> Tensor:
        """Read the 4-bit fields of `shape`, which are packed along `axis`."""
        found, needed = self.shape(key), [size // 8 if i == axis else size for i, size in enumerate(shape)]
        bits, rest = divmod(32 * found[axis], shape[axis])
        if self.tensors[key].dtype == torch.int32 and found[1 - axis] == needed[1 - axis] and bits != 4 and not rest:
            raise ValueError(
                f"{self.label(key)} has shape {found}, which is {bits} bits for each of {shape} values, "
                "but only 4 bits are supported"
            )
        return self.read(key, (torch.int32,), needed)

    def groups(self, key: str, axis: int, depth: int) -> int:
        """The number of groups in a row, which the scales `key` have along `axis`."""
        groups = self.shape(key)[axis]
        if depth / groups not in GROUP_SIZES:
            found = "one scale per channel" if groups == 1 else f"a group size of {depth / groups:g}"
            raise ValueError(
                f"{self.label(key)} has {groups} groups for {depth} inputs, which is {found}, "
                f"but the group size must be {' or '.join(map(str, GROUP_SIZES))} and divide the inputs"
            )
        return groups

    def require_ordered_groups(self, key: str, depth: int, groups: int) -> None:
        if key in self.tensors:
            index = self.read(key, check.INTEGERS, [depth])
            if not torch.equal(index.long(), torch.arange(depth, device=index.device) // (depth // groups)):
                raise ValueError(
                    f"{self.label(key)} reorders the groups (desc_act, or actorder='group'), "
                    "but each group must be consecutive inputs"
                )


def _gptq(source: Source, rows: int, depth: int, stores_zero_minus_one: bool) -> Quantized:
    codes = nibbles(source.words("qweight", [depth, rows], 0).T)
    groups = source.groups("scales", 0, depth)
    source.require_ordered_groups("g_idx", depth, groups)
    zeros = source.words("qzeros", [groups, rows], 1)
    if stores_zero_minus_one:
        # GPTQModel subtracts from the whole word, so a zero point of 0 is stored as 15 and borrows from the next.
        zeros = zeros + 0x11111111
    return Quantized(codes, source.read("scales", check.FLOATS, [groups, rows]).T, nibbles(zeros).T)


def _awq(source: Source, rows: int, depth: int) -> Quantized:
    def transposed(key: str, length: int) -> Tensor:
        return nibbles(source.words(key, [length, rows], 1)).unflatten(1, (-1, 8))[:, :, _AWQ_NIBBLES].flatten(1).T

    codes, groups = transposed("qweight", depth), source.groups("scales", 0, depth)
    zeros = transposed("qzeros", groups) if "qzeros" in source.tensors else None
    return Quantized(codes, source.read("scales", check.FLOATS, [groups, rows]).T, zeros)


def _compressed_tensors(source: Source, rows: int, depth: int) -> Quantized:
    codes = nibbles(source.words("weight_packed", [rows, depth], 1))
    if "weight_shape" in source.tensors and (shape := source.tensors["weight_shape"].tolist()) != [rows, depth]:
        raise ValueError(f"{source.label('weight_shape')} is {shape} but the other tensors are for {[rows, depth]}")
    groups, zeros = source.groups("weight_scale", 1, depth), None
    source.require_ordered_groups("weight_g_idx", depth, groups)
    if "weight_zero_point" in source.tensors:
        zeros = nibbles(source.words("weight_zero_point", [rows, groups], 0).T).T
    return Quantized(codes, source.read("weight_scale", check.FLOATS, [rows, groups]), zeros)


def _mxfp4(source: Source, rows: int, depth: int) -> Quantized:
    codes = nibbles(source.read("blocks", (torch.uint8,), [rows, depth // RUN, RUN // 2])).flatten(1)
    scales = source.read("scales", (torch.uint8, torch.float8_e8m0fnu), [rows, depth // RUN]).view(torch.uint8)
    if (scales == _E8M0_NAN).any():
        raise ValueError(f"{source.label('scales')} holds {_E8M0_NAN}, which is NaN, but must hold 0 to 254")
    return Quantized(codes, scales, None)


class Format(NamedTuple):
    read: Callable[[Source, int, int], Quantized]  # takes the rows and the depth
    required: tuple[str, ...]  # the weights, the scales, and any others
    optional: tuple[str, ...]
    row_axis: int  # of the scales
    description: str


def _gptq_format(is_v1: bool) -> Format:
    return Format(
        partial(_gptq, stores_zero_minus_one=is_v1), ("qweight", "scales", "qzeros"), ("g_idx", "bias"), 1,
        "GPTQ's own layout, not Marlin's or BitBLAS's",
    )  # fmt: skip


GPTQ_VERSIONS = {"gptq": _gptq_format(True), "gptq_v2": _gptq_format(False)}
FORMATS = {
    "gptq": GPTQ_VERSIONS["gptq"],
    "awq": Format(_awq, ("qweight", "scales"), ("qzeros", "bias"), 1, "AWQ's GEMM version, not GEMV or Marlin"),
    "compressed-tensors": Format(
        _compressed_tensors, ("weight_packed", "weight_scale"),
        ("weight_zero_point", "weight_shape", "weight_g_idx", "bias"), 0, "pack-quantized integers, not NVFP4 or MXFP4",
    ),
    MXFP4: Format(_mxfp4, ("blocks", "scales"), ("bias",), 0, "MXFP4 as gpt-oss stores it, not NVFP4"),
}  # fmt: skip
