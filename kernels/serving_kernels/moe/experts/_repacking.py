"""Turn a checkpoint's 4-bit matrices into the fields of `Experts`. Only one matrix is unpacked at a time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime import arguments as check
from ._checkpoints import FORMATS, GPTQ_VERSIONS, Format, Quantized, Source
from ._packed_layout import MXFP4, RUN, SCALE_DTYPES, SYMMETRIC_ZERO, pack_codes, pack_scales, pack_zeros

# One matrix of every expert: a dict of tensors for each, or one dict of tensors whose first dimension is the expert.
Stored = Sequence[Mapping[str, Tensor]] | Mapping[str, Tensor]

_PACKINGS = {dtype: packing for packing, dtype in SCALE_DTYPES.items()}


def repack(
    format: str,
    matrices: dict[str, Stored | None],
    checkpoint_format: str | None,
    interleaved: bool | None,
    device: torch.device | str | None,
) -> dict[str, Any]:
    stored_as = _chosen_format(format, checkpoint_format)
    sources = _sources(matrices, stored_as, device)
    check.one_of("interleaved", interleaved, (None, True, False))
    if interleaved and "gate_up" not in sources:
        raise ValueError("interleaved is True but gate and up are given separately: it describes the rows of gate_up")
    hidden, intermediate = _sizes(sources, stored_as)
    layer = _Layer(len(sources["down"]), hidden, intermediate, format == MXFP4 if interleaved is None else interleaved)
    for name, experts in sources.items():
        rows, depth = layer.shapes[name]
        for expert, source in enumerate(experts):
            try:
                matrix = stored_as.read(source, rows, depth)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{error} ({format!r} reads {stored_as.description})") from None
            layer.add(name, expert, source, matrix)
    if format == "gptq":
        _check_gptq_version(checkpoint_format or "gptq", layer.zero_points)
    return layer.fields()


def _chosen_format(format: str, checkpoint_format: str | None) -> Format:
    check.one_of("format", format, tuple(FORMATS))
    if checkpoint_format is None:
        return FORMATS[format]
    if format != "gptq":
        raise ValueError(f"checkpoint_format is {checkpoint_format!r} but must be None, since format is not 'gptq'")
    check.one_of("checkpoint_format", checkpoint_format, tuple(GPTQ_VERSIONS))
    return GPTQ_VERSIONS[checkpoint_format]


def _check_gptq_version(version: str, zero_points: set[int]) -> None:
    """The tensors do not name their version, but a symmetric checkpoint that is read as the other one is off by one."""
    other, misread = ("gptq_v2", SYMMETRIC_ZERO + 1) if version == "gptq" else ("gptq", SYMMETRIC_ZERO - 1)
    if zero_points == {misread}:
        raise ValueError(
            f"checkpoint_format is {version!r}, which makes every zero point {misread}: "
            f"this is a symmetric checkpoint, and needs checkpoint_format={other!r}"
        )


def _sources(
    matrices: dict[str, Stored | None], stored_as: Format, device: torch.device | str | None
) -> dict[str, list[Source]]:
    given = {name: _per_expert(name, stored, stored_as) for name, stored in matrices.items() if stored is not None}
    if given.keys() not in ({"gate", "up", "down"}, {"gate_up", "down"}):
        raise ValueError(f"the matrices are {list(given)} but must be gate, up and down, or gate_up and down")
    for name, experts in given.items():
        if len(experts) != len(given["down"]):
            raise ValueError(f"{name} has {len(experts)} experts but down has {len(given['down'])}")
    place = given["down"][0][stored_as.required[0]].device if device is None else torch.device(device)
    return {name: [Source(f"{name}[{i}]", each, place) for i, each in enumerate(given[name])] for name in given}


def _per_expert(name: str, stored: Stored, stored_as: Format) -> Sequence[Mapping[str, Tensor]]:
    if isinstance(stored, Mapping):
        _check_keys(name, stored, stored_as)
        counts = {key: len(tensor) if tensor.dim() else 0 for key, tensor in stored.items()}
        if len({*counts.values()}) > 1:
            raise ValueError(f"{name} is one dict, so each tensor must start with the experts, but they have {counts}")
        stored = [{key: tensor[i] for key, tensor in stored.items()} for i in range(max(counts.values()))]
    if not isinstance(stored, Sequence):
        raise TypeError(f"{name} is {type(stored).__name__} but must be a dict of tensors, or a list of such dicts")
    if not stored:
        raise ValueError(f"{name} has no experts but must have at least one")
    for expert, tensors in enumerate(stored):
        _check_keys(f"{name}[{expert}]", tensors, stored_as)
    return stored


def _check_keys(name: str, tensors: Mapping[str, Tensor], stored_as: Format) -> None:
    """An unknown tensor, such as NVFP4's global scale, may change what the others mean."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"{name} is {type(tensors).__name__} but must be a dict of tensors")
    if not {*stored_as.required} <= tensors.keys() <= {*stored_as.required, *stored_as.optional}:
        raise ValueError(
            f"{name} has {list(tensors)} but must have {list(stored_as.required)}, and may have "
            f"{list(stored_as.optional)} (the format is {stored_as.description})"
        )
    for key, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}[{key!r}] is {type(tensor).__name__} but must be a tensor")


def _sizes(sources: dict[str, list[Source]], stored_as: Format) -> tuple[int, int]:
    """H and I come from the scales, whose shapes do not depend on the number of bits."""
    first, key = "gate" if "gate" in sources else "gate_up", stored_as.required[1]
    hidden, rows = (sources[name][0].shape(key)[stored_as.row_axis] for name in ("down", first))
    per_output = 1 if first == "gate" else 2
    for name, size, multiple in (("down", hidden, RUN), (first, rows, RUN * per_output)):
        if size % multiple:
            raise ValueError(
                f"{sources[name][0].label(key)} is for {size} outputs, but they must be a multiple of {multiple} "
                f"(the format is {stored_as.description})"
            )
    return hidden, rows // per_output


class _Layer:
    """The fields of `Experts`, as they are filled in. `shapes` has the rows and the depth of each stored matrix."""

    def __init__(self, count: int, hidden: int, intermediate: int, interleaved: bool) -> None:
        self._count, self._intermediate, self._interleaved = count, intermediate, interleaved
        self.shapes = dict.fromkeys(("gate", "up"), (intermediate, hidden))
        self.shapes |= {"gate_up": (2 * intermediate, hidden), "down": (hidden, intermediate)}
        self.zero_points: set[int] = set()  # the least and the greatest of each matrix
        self._tensors: dict[str, Tensor] = {}
        self._first: dict[str, tuple[str, Any]] = {}  # for each property, the first matrix's name and value

    def add(self, name: str, expert: int, source: Source, matrix: Quantized) -> None:
        field, (rows, depth) = "down" if name == "down" else "gate_up", matrix.codes.shape
        bias = source.read("bias", check.FLOATS, [rows]) if "bias" in source.tensors else None
        self._require_same(source, "group size", depth // matrix.scales.shape[1])
        self._require_same(source, "scale dtype", matrix.scales.dtype)
        self._require_same(source, "zero points", "absent" if matrix.zeros is None else "present")
        self._require_same(source, f"{field} bias", "absent" if bias is None else bias.dtype)
        packed = {field: pack_codes(matrix.codes), f"{field}_scale": pack_scales(matrix.scales)}
        if matrix.zeros is not None:
            packed[f"{field}_zero"] = pack_zeros(matrix.zeros)
            self.zero_points.update(map(int, torch.aminmax(matrix.zeros)))
        if bias is not None:
            packed[f"{field}_bias"] = bias
        for key, values in packed.items():
            axis = 0 if key == field else values.dim() - 1  # of the rows
            if key not in self._tensors:
                shape = [self.shapes[field][0] if i == axis else size for i, size in enumerate(values.shape)]
                self._tensors[key] = values.new_empty(self._count, *shape)
            for stored, kept in self._rows(name):
                self._tensors[key][expert].movedim(axis, 0)[kept] = values.movedim(axis, 0)[stored]

    def _rows(self, name: str) -> Iterator[tuple[slice, slice]]:
        """Yield rows of the stored matrix, and where they are kept. The gate's come first."""
        whole, gate, up = slice(None), slice(self._intermediate), slice(self._intermediate, None)
        if name == "gate_up" and self._interleaved:
            yield slice(0, None, 2), gate
            yield slice(1, None, 2), up
        else:
            yield whole, {"gate": gate, "up": up}.get(name, whole)

    def _require_same(self, source: Source, what: str, value: Any) -> None:
        name, first = self._first.setdefault(what, (source.name, value))
        if value != first:
            raise ValueError(f"{source.name} and {name} must have the same {what}, but have {value} and {first}")

    def fields(self) -> dict[str, Any]:
        is_symmetric = self.zero_points == {SYMMETRIC_ZERO}  # GPTQ stores these too, and the kernels need not load them
        tensors = {key: value for key, value in self._tensors.items() if not (is_symmetric and key.endswith("_zero"))}
        return {
            **tensors,
            "packing": _PACKINGS[self._first["scale dtype"][1]],
            "group_size": self._first["group size"][1],
        }
