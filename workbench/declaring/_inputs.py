"""Build a case's arguments: seeded, on the workbench's device, and with nothing left uninitialised."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from serving_kernels.tooling import without_dispatch_modes

from ..common import map_distinct, meta_tensor, tensors_in
from ._cases import Case
from ._op import Inputs, Op

_UNINITIALISED = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.randint}


class TooLarge(Exception):
    """The case would take the interpreter too long."""


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def marker_value(dtype: torch.dtype, second: bool = False) -> float | int:
    """One of two unlikely values that mark unwritten memory. A right answer can equal one of them, but not both."""
    if dtype == torch.bool:
        return not second
    if dtype.is_floating_point or dtype.is_complex:
        return -416.0 if second else float("nan")
    return torch.iinfo(dtype).max // (5 if second else 3)


class MarkedAllocations(TorchFunctionMode):
    """Fills what `torch.empty` returns with the marker, since reused memory often holds an earlier, right answer."""

    def __init__(self, second: bool = False, max_elements: int | None = None) -> None:
        super().__init__()
        self._second, self._max_elements = second, max_elements

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._max_elements is not None and func in _FACTORIES:
            shape_only = {k: v for k, v in kwargs.items() if k not in ("generator", "out", "pin_memory")}
            if func(*args, **{**shape_only, "device": "meta"}).numel() > self._max_elements:
                raise TooLarge
        result = func(*args, **kwargs)
        if func in _UNINITIALISED:
            # If the launch cache saw this as the launcher's own work, it would never cache the call.
            with without_dispatch_modes():
                result.fill_(marker_value(result.dtype, self._second))
        return result


class ZeroedAllocations(TorchFunctionMode):
    """For a launcher whose kernels do not run. It may go on to use their results as indices, and 0 is the safest."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.zero_() if func in _UNINITIALISED else result


@contextlib.contextmanager
def seeded(seed: int, on: torch.device) -> Iterator[None]:
    """Seed Python, NumPy and torch, and restore the notebook's own random states afterwards."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[on] if on.type == "cuda" else []):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if on.type == "cuda":
            torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def make_inputs(op: Op, case: Case, seed: int = 0, max_elements: int | None = None) -> Inputs:
    on = device()
    with seeded(seed, on), on, MarkedAllocations(max_elements=max_elements):
        inputs = op.inputs(**case)
    if not isinstance(inputs, dict):
        raise TypeError(f"the inputs function of {op.name} returned {type(inputs).__name__} but must return a dict")
    fixed = op.contiguous if isinstance(op.contiguous, tuple) else ()
    for option, names in (("writes", op.writes), ("has the scratch", op.scratch), ("needs a contiguous", fixed)):
        for name in names:
            if name.partition(".")[0].partition("[")[0] not in inputs:
                raise ValueError(f"{op.name} {option} {name!r}, but its inputs are: {', '.join(inputs)}")
    if max_elements is not None and any(t.numel() > max_elements for t in tensors_in(inputs).values()):
        raise TooLarge
    # `inputs` may return tensors that the notebook holds. A deep copy keeps their strides and aliasing.
    storages: dict[int, Any] = {}
    return map_distinct(lambda _, tensor: copy.deepcopy(tensor.detach(), storages), inputs)


def small_cases(op: Op, cases: list[Case]) -> list[Case]:
    """Select the cases that are small enough for the interpreter, or else the smallest ones."""
    max_elements = 2**19
    while not (small := [case for case in cases if _fits(op, case, max_elements)]):
        max_elements *= 2
    return small


def _fits(op: Op, case: Case, max_elements: int) -> bool:
    try:
        make_inputs(op, case, max_elements=max_elements)
    except TooLarge:
        return False
    return True


def meta_inputs(op: Op, case: Case) -> Inputs:
    """Build the case's inputs on the meta device, with the shapes, strides and alignment that Triton compiles for."""
    inputs = None
    # Build a small case for real. Otherwise an `inputs` that caches its tensors would keep meta ones for checks.
    with contextlib.suppress(TooLarge):
        inputs = make_inputs(op, case, max_elements=2**20)
    if inputs is None:
        with seeded(0, torch.device("meta")), torch.device("meta"):
            inputs = op.inputs(**case)
    starts: dict[torch.UntypedStorage, int] = {}

    def on_meta(_: str, tensor: torch.Tensor) -> torch.Tensor:
        # Every meta storage starts at address 0, so without offsets a launcher would see them all as overlapping.
        start = starts.setdefault(tensor.untyped_storage(), (len(starts) + 1) << 48)
        offset = start // tensor.itemsize + int(tensor.storage_offset())
        return meta_tensor(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype)

    return map_distinct(on_meta, inputs)
