"""Compute the reference's outputs for one set of inputs, and compare an implementation's outputs with them."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch

from ..common import bits, is_out_of_memory, map_distinct, tensors_in
from ..declaring import Inputs, Op, marker_value
from ._comparison import raise_if_wrong, same_elements, wrong_elements
from ._mismatch import Mismatch
from ._top_k import TopKCalls

Outputs = dict[str, torch.Tensor]


def _returned(result: Any, written: Outputs) -> Outputs:
    """Name the returned tensors: by the fields of a named tuple or dict, or else as `result` or `result[i]`.

    A written argument that is also returned does not count as another output.
    """
    result = _numbers_as_tensors(result)
    tensors = tensors_in(result, "" if isinstance(result, dict) or hasattr(result, "_fields") else "result")
    return {name: t for name, t in tensors.items() if not any(t is output for output in written.values())}


def _numbers_as_tensors(result: Any) -> Any:
    if isinstance(result, (int, float)):
        return torch.tensor(result, dtype=torch.float32 if isinstance(result, float) else torch.int64, device="cpu")
    if isinstance(result, dict):
        return {name: _numbers_as_tensors(item) for name, item in result.items()}
    if isinstance(result, (tuple, list)):
        items = [_numbers_as_tensors(item) for item in result]
        return type(result)(*items) if hasattr(result, "_fields") else items
    return result


def _written(op: Op, inputs: Inputs) -> Outputs:
    return {path: tensor for path, tensor in tensors_in(inputs).items() if op._writes(path)}


def _widened(_: str, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


class Expectation:
    def __init__(self, op: Op, inputs: Inputs) -> None:
        self.op, self.inputs = op, inputs
        self.written = list(_written(op, inputs))
        self._check_no_overlap()
        scratch = map_distinct(lambda _, tensor: tensor.detach().clone(), inputs)
        self.native = self._reference(scratch)
        self.returned = [name for name in self.native if name not in self.written]
        self._check_writes_declared(scratch)
        if not self.native:
            raise ValueError(f"{op.name} returns no tensor and writes none: list its outputs in writes=[...]")

        # These are written without being read, so a run starts with markers in them. The rest are updated in place.
        self.overwritten = [name for name in self.written if self._ignores_contents(name)]
        self.precise = self.native
        self._top_k = TopKCalls()
        with contextlib.suppress(RuntimeError, TypeError), self._top_k:  # the reference may not accept float64
            wide = self._reference(map_distinct(_widened, inputs))
            if {k: t.shape for k, t in wide.items()} == {k: t.shape for k, t in self.native.items()}:
                self.precise = wide

    def _reference(self, inputs: Inputs) -> Outputs:
        written = _written(self.op, inputs)
        return _returned(self.op.reference(**inputs), written) | written

    def _check_no_overlap(self) -> None:
        """The check gives each tensor its own memory, which would hide the effect of an overlap."""
        tensors = tensors_in(self.inputs)
        for name, (other, view) in itertools.product(self.written, tensors.items()):
            output = tensors[name]
            if view is not output and view.untyped_storage().data_ptr() == output.untyped_storage().data_ptr():
                marks = torch.zeros(output.untyped_storage().nbytes(), dtype=torch.bool, device=output.device)
                _bytes_of(output, marks).fill_(True)
                if _bytes_of(view, marks).any():
                    advice = "pass one tensor for both, or separate them"
                    raise ValueError(f"{name} is written and overlaps {other}: {advice}")

    def _check_writes_declared(self, after: Inputs) -> None:
        before = tensors_in(self.inputs)
        outputs = {id(before[name]) for name in self.written}
        for path, tensor in tensors_in(after).items():
            if id(before[path]) not in outputs and not torch.equal(bits(tensor), bits(before[path].detach())):
                raise ValueError(f"the reference of {self.op.name} changes {path}, so add it to writes=[...]")

    def _ignores_contents(self, name: str) -> bool:
        for second in (False, True):
            scratch = map_distinct(lambda _, tensor: tensor.detach().clone(), self.inputs)
            tensor = tensors_in(scratch)[name]
            if not tensor.is_floating_point() and not _holds_one_value(tensor):
                return False  # it may hold indices, and the marker would send the reference out of bounds
            tensor.fill_(marker_value(tensor.dtype, second))
            try:
                outputs = self._reference(scratch)
            except (RuntimeError, IndexError) as error:
                if is_out_of_memory(error):  # or the check would silently go on without markers
                    raise
                return False
            if not all(same_elements(outputs[k], expected).all() for k, expected in self.native.items()):
                return False
        return True

    def mark_outputs(self, inputs: Inputs, second: bool = False) -> None:
        tensors = tensors_in(inputs)
        for name in self.overwritten:
            tensors[name].fill_(marker_value(tensors[name].dtype, second))

    def outputs(self, inputs: Inputs, result: Any) -> Outputs:
        """Collect an implementation's outputs under the reference's names. A plain tuple may replace a named one."""
        written = _written(self.op, inputs)
        returned = _returned(result, written) if self.returned else {}
        if len(returned) != len(self.returned):
            raise Mismatch(f"it returned {len(returned)} tensors, but the reference returns {len(self.returned)}")
        if returned.keys() != set(self.returned):
            returned = dict(zip(self.returned, returned.values(), strict=True))
        return returned | written

    def verify(self, got: Outputs) -> None:
        for name, native in self.native.items():
            found, needed = (f"{t.dtype} {list(t.shape)} on {t.device}" for t in (got[name], native))
            if found != needed:
                raise Mismatch(f"{name} is {found} but should be {needed}", output=name)
        if self.op.compare is not None:
            self._compare_with(self.op.compare, got)
            return
        for name, native in self.native.items():
            differs = ~same_elements(got[name], native)
            if differs.any():
                precise = self.precise[name]
                wrong = differs & wrong_elements(got[name], precise, self.op.rtol, self.op.atol)
                if not native.is_floating_point():
                    wrong &= ~self._top_k.equivalent(got[name], precise)
                raise_if_wrong(name, wrong, got[name], precise)

    def _compare_with(self, compare: Callable[..., Any], got: Outputs) -> None:
        try:
            verdict = compare(got, self.precise, self.inputs)
        except Mismatch:
            raise
        except AssertionError as error:
            raise Mismatch(str(error) or "the op's own comparison failed") from error
        if verdict is not None and not verdict:
            raise Mismatch("the op's own comparison returned False")


def _bytes_of(tensor: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
    size = tensor.itemsize
    strides = [stride * size for stride in tensor.stride()]
    return marks.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)


def _holds_one_value(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or bool((tensor == tensor.flatten()[0]).all())
