"""Compute the reference's outputs for one set of inputs, and compare an implementation's outputs with them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..common import bits, is_out_of_memory, map_distinct, tensors_in
from ..declaring import Inputs, Op, device, marker_value, seeded
from ._comparison import raise_if_wrong, same_elements, wrong_elements
from ._distribution import Distribution
from ._mismatch import Mismatch
from ._tolerance import Tolerance
from ._top_k import TopKCalls

Outputs = dict[str, torch.Tensor]

_DRAW_SEED = 1_000_003  # not a seed of the inputs, whose random numbers the draws would then repeat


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


def _written(op: Op, inputs: Inputs, with_scratch: bool = False) -> Outputs:
    tensors = tensors_in(inputs).items()
    return {path: tensor for path, tensor in tensors if op._writes(path) or (with_scratch and op._is_scratch(path))}


def _widened(_: str, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _copies(inputs: Inputs) -> Inputs:
    return map_distinct(lambda _, tensor: tensor.detach().clone(), inputs)


def seeded_if_random(op: Op) -> contextlib.AbstractContextManager[None]:
    """A random op may draw from torch's own generator, and a check of it must still repeat."""
    return contextlib.nullcontext() if op.distribution is None else seeded(_DRAW_SEED, device())


def _reference_outputs(op: Op, inputs: Inputs) -> Outputs:
    written = _written(op, inputs)
    with seeded_if_random(op):
        return _returned(op.reference(**inputs), _written(op, inputs, with_scratch=True)) | written


def _outputs_from_copies(op: Op, inputs: Inputs) -> Outputs:
    return _reference_outputs(op, _copies(inputs))


class Expectation:
    def __init__(self, op: Op, inputs: Inputs) -> None:
        self.op, self.inputs = op, inputs
        self.written = list(_written(op, inputs))
        self._check_no_overlap()
        copies = _copies(inputs)
        self.native = _reference_outputs(self.op, copies)
        self.returned = [name for name in self.native if name not in self.written]
        self._check_writes_declared(copies)
        if not self.native:
            raise ValueError(f"{op.name} returns no tensor and writes none: list its outputs in writes=[...]")
        returned = {name: self.native[name] for name in self.returned}
        self.distribution = None if op.distribution is None else Distribution(op, _copies(inputs), returned)

        # These are written without being read, so a run starts with markers in them. The rest are updated in place.
        self.overwritten = [name for name in self.written if self._ignores_contents(name)]
        self.precise = self.native
        self._top_k = TopKCalls()
        self._lacked_memory = False
        try:
            with self._top_k:
                wide = _reference_outputs(self.op, map_distinct(_widened, inputs))
            if {k: t.shape for k, t in wide.items()} == {k: t.shape for k, t in self.native.items()}:
                self.precise = wide
        except (RuntimeError, TypeError) as error:  # the reference may not accept float64
            self._lacked_memory = is_out_of_memory(error)
        for option in (op.rtol, op.atol):
            if isinstance(option, Mapping) and (unknown := option.keys() - self.native.keys()):
                raise ValueError(f"a tolerance names {min(unknown)!r}, but the outputs are: {', '.join(self.native)}")
        self._tolerance = Tolerance(op, inputs, functools.partial(_outputs_from_copies, op, inputs), self.native)
        self.uncompared = 0  # how many more tensors an adopted launcher returned than its reference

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
        outputs = set(map(id, _written(self.op, self.inputs, with_scratch=True).values()))
        for path, tensor in tensors_in(after).items():
            if id(before[path]) not in outputs and not torch.equal(bits(tensor), bits(before[path].detach())):
                raise ValueError(f"the reference of {self.op.name} changes {path}, so add it to writes=[...]")

    def _ignores_contents(self, name: str) -> bool:
        for second in (False, True):
            copies = _copies(self.inputs)
            tensor = tensors_in(copies)[name]
            if not tensor.is_floating_point() and not _holds_one_value(tensor):
                return False  # it may hold indices, and the marker would send the reference out of bounds
            tensor.fill_(marker_value(tensor.dtype, second))
            try:
                outputs = _reference_outputs(self.op, copies)
            except (RuntimeError, IndexError) as error:
                if is_out_of_memory(error):  # or the check would silently go on without markers
                    raise
                return False
            if not all(same_elements(outputs[k], expected).all() for k, expected in self.native.items()):
                return False
        return True

    def mark_outputs(self, inputs: Inputs, second: bool = False) -> None:
        tensors = tensors_in(inputs)
        for name in [*self.overwritten, *filter(self.op._is_scratch, tensors)]:
            tensors[name].fill_(marker_value(tensors[name].dtype, second))

    def outputs(self, inputs: Inputs, result: Any) -> Outputs:
        """Collect an implementation's outputs under the reference's names. A plain tuple may replace a named one."""
        written = _written(self.op, inputs)
        returned = _returned(result, _written(self.op, inputs, with_scratch=True)) if self.returned else {}
        if self.op._is_adopted and len(returned) > len(self.returned):
            self.uncompared = len(returned) - len(self.returned)
            named = [name for name in self.returned if name in returned and not name.startswith("result")]
            returned = {name: returned[name] for name in named or list(returned)[: len(self.returned)]}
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
        if self.distribution is not None:
            self.distribution.verify_support(got[self.distribution.name])
        try:
            self._verify_values(got)
        except Mismatch as mismatch:
            if not self._lacked_memory:
                raise
            raise torch.OutOfMemoryError(
                f"the reference of {self.op.name} ran out of memory in float64, so this difference from its rounded "
                f"result may be no fault. Free some memory, or check a smaller case. The difference: {mismatch}"
            ) from None

    def _verify_values(self, got: Outputs) -> None:
        if self.op.compare is not None and self._compare_with(self.op.compare, got):
            return
        for name in self.native if self.distribution is None else self.written:
            if (differs := ~same_elements(got[name], self.native[name])).any():
                self._verify_output(name, got[name], differs)

    def _verify_output(self, name: str, got: torch.Tensor, differs: torch.Tensor) -> None:
        precise = self.precise[name]
        is_integer = not (got.is_floating_point() or got.is_complex())
        if is_integer:
            differs &= ~self._top_k.equivalent(got, precise)
        # Wide integers are usually indices, to which a tolerance that was meant for the floats must not apply.
        is_index = is_integer and (got.itemsize > 2 or got.dtype == torch.bool)
        rtol, atol = (
            option.get(name) if isinstance(option, Mapping) else None if is_index else option
            for option in (self.op.rtol, self.op.atol)
        )
        if rtol is None and atol is None and not got.is_complex():
            self._tolerance.verify(name, got, precise, differs)
        else:
            raise_if_wrong(name, differs & wrong_elements(got, precise, rtol, atol), got, precise)

    def _compare_with(self, compare: Callable[..., Any], got: Outputs) -> bool:
        """Return False if it leaves this case to the default comparison."""
        try:
            verdict = compare(got, self.precise, self.inputs)
        except Mismatch:
            raise
        except AssertionError as error:
            raise Mismatch(str(error) or "the op's own comparison failed") from error
        if verdict is NotImplemented:
            return False
        if verdict is not None and not verdict:
            raise Mismatch("the op's own comparison returned False")
        return True


def _bytes_of(tensor: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
    size = tensor.itemsize
    strides = [stride * size for stride in tensor.stride()]
    return marks.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)


def _holds_one_value(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or bool((tensor == tensor.flatten()[0]).all())
