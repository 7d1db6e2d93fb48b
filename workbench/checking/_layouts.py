"""Copies of the arguments in other memory layouts, each between guard bands."""

import itertools
from collections.abc import Callable

import torch

from serving_kernels.tooling import span

from ..common import bits, map_distinct, meta_tensor, tensors_in
from ..declaring import Inputs, Op
from ._mismatch import Mismatch, at_elements

AS_GIVEN = "as given"
# For each layout: the padding of the n-th tensor's rows, and the shift of every tensor's start, in elements.
# The padding differs between tensors, to catch a kernel that uses one's stride for another.
LAYOUTS: dict[str, tuple[Callable[[int], int], int]] = {
    AS_GIVEN: (lambda n: 0, 0),
    "padded rows": (lambda n: 16 * (n + 1), 0),
    "odd row strides": (lambda n: 2 * n + 1, 0),
    "misaligned storage": (lambda n: 0, 1),
}
OTHER_LAYOUTS = [name for name in LAYOUTS if name != AS_GIVEN]
# Most kernels assume that a row is contiguous, so a wrong result in this layout is only ever a note.
TRANSPOSED = "transposed inputs"
LAYOUT_ADVICE = "Handle this layout too, refuse it by raising ValueError, or declare the op with contiguous=True."
_GUARD_ELEMENTS = 4096  # on either side of a tensor; a multiple of any alignment


def _geometry(tensor: torch.Tensor, layout: str, position: int) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    padding, shift = LAYOUTS.get(layout, LAYOUTS[AS_GIVEN])
    shape, strides = tuple(tensor.shape), tensor.stride()
    if layout == TRANSPOSED and _can_transpose(tensor):
        strides = (*strides[:-2], 1, shape[-2])
    if padding(position) and tensor.dim() > 1 and tensor.is_contiguous():
        steps = [1]
        for size in reversed(shape[1:]):
            steps.append(steps[-1] * size + padding(position))
        strides = tuple(reversed(steps))
    return shape, strides, _GUARD_ELEMENTS + int(tensor.storage_offset()) % 256 + shift


def _can_transpose(tensor: torch.Tensor) -> bool:
    return tensor.dim() > 1 and min(tensor.shape[-2:]) > 1 and tensor.is_contiguous()


def _layout_of(op: Op, path: str, layout: str) -> str:
    is_fixed = op._keeps_layout(path) or op._is_scratch(path)
    return AS_GIVEN if is_fixed or (layout == TRANSPOSED and (op._writes(path) or op.contiguous == "rows")) else layout


def changes_layout(op: Op, inputs: Inputs, layout: str) -> bool:
    tensors = [tensor for path, tensor in tensors_in(inputs).items() if _layout_of(op, path, layout) == layout]
    return any(map(_can_transpose, tensors)) if layout == TRANSPOSED else bool(tensors)


def meta_arguments(op: Op, inputs: Inputs, layout: str) -> Inputs:
    """Make meta tensors for which a launcher compiles the same code as for `GuardedInputs` in that layout."""
    positions = itertools.count()

    def on_meta(path: str, tensor: torch.Tensor) -> torch.Tensor:
        return meta_tensor(*_geometry(tensor, _layout_of(op, path, layout), next(positions)), tensor.dtype)

    return map_distinct(on_meta, inputs)


class _Buffer:
    def __init__(self, tensor: torch.Tensor, layout: str, position: int, written: bool) -> None:
        self.geometry = shape, strides, offset = _geometry(tensor, layout, position)
        self.memory = tensor.new_empty(offset + span(shape, strides) + _GUARD_ELEMENTS)
        # Inputs are surrounded by NaN, so that reading a guard band corrupts the result. Outputs get a different
        # pattern, so that a copy from one guard band to another is detected.
        self.memory.view(torch.uint8).fill_(0xFF if tensor.is_floating_point() and not written else 0xA5)
        self.tensor, self.written = self.memory.as_strided(*self.geometry), written
        self.fill(tensor)

    def fill(self, source: torch.Tensor) -> None:
        # An expanded dimension holds one element, however long it is.
        stored = tuple(slice(0, 1 if stride == 0 else None) for stride in self.tensor.stride())
        self.tensor[stored] = source.detach()[stored]

    def verify(self, name: str, before: torch.Tensor) -> None:
        changed = bits(self.memory) != before
        if self.memory.is_complex():
            changed = changed.any(-1)
        inside = changed.as_strided(*self.geometry)
        if not self.written and inside.any():
            hint = ": this input was changed, but the reference does not write it and it is not in the op's `scratch`"
            original = before.flatten().view(self.memory.dtype).as_strided(*self.geometry)
            raise at_elements(name, inside, self.tensor, original, hint)
        inside.fill_(False)
        if changed.any():
            shape, strides, offset = self.geometry
            first, length = int(changed.nonzero()[0]) - offset, span(shape, strides)
            place = "before its start" if first < 0 else "past its end" if first >= length else "between its rows"
            problem = f"{int(changed.sum())} elements outside {name} were overwritten, first {place}, at offset {first}"
            raise Mismatch(problem, output=name, out_of_bounds=True)


class GuardedInputs:
    """Holds the copies in `inputs`. Change them with `fill`, then call `snapshot` before a run and `verify` after."""

    def __init__(self, op: Op, inputs: Inputs, layout: str) -> None:
        self._buffers: dict[str, _Buffer] = {}
        self._before: dict[str, torch.Tensor] = {}
        written = {
            id(tensor) for path, tensor in tensors_in(inputs).items() if op._writes(path) or op._is_scratch(path)
        }

        def place(path: str, tensor: torch.Tensor) -> torch.Tensor:
            self._buffers[path] = _Buffer(
                tensor, _layout_of(op, path, layout), len(self._buffers), id(tensor) in written
            )
            return self._buffers[path].tensor

        self.inputs: Inputs = map_distinct(place, inputs)

    def fill(self, inputs: Inputs) -> None:
        sources = tensors_in(inputs)
        for path, buffer in self._buffers.items():
            buffer.fill(sources[path])

    def snapshot(self) -> None:
        self._before.clear()  # frees the old snapshot before the new one is allocated
        self._before = {path: bits(buffer.memory).clone() for path, buffer in self._buffers.items()}

    def verify(self) -> None:
        for path, buffer in self._buffers.items():
            buffer.verify(path, self._before[path])
