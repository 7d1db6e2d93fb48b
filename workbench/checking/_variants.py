"""The variants in which a check runs a launcher on one case: twice as given, in other layouts, and in a graph."""

import contextlib
import functools
import math
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from serving_kernels import runtime
from serving_kernels.graphs import CaptureError
from serving_kernels.tooling import kernel_line

from ..common import bits, capture, is_out_of_memory, keep_gpu_busy, map_tensors, side_stream, tensors_in
from ..declaring import Impl, Inputs, MarkedAllocations, Op, TooLarge, Unsupported, device
from ._expectation import Expectation, Outputs, seeded_if_random
from ._layouts import AS_GIVEN, OTHER_LAYOUTS, GuardedInputs, changes_layout
from ._mismatch import Mismatch, at_elements

Launch = Callable[..., Any]

# The interpreter takes milliseconds per program.
_MAX_PROGRAMS = 128


class Refused(Exception):
    """The launcher rejected its arguments on purpose."""


def _is_refusal(error: Exception) -> bool:
    """Whether a launcher's error is a deliberate rejection of the arguments, rather than a crash or a compile error."""
    if isinstance(error, (runtime.NoGpuError, runtime.CompileError)) or "CUDA error" in str(error):
        return False
    if is_out_of_memory(error) or kernel_line(error):
        return False
    return isinstance(error, AssertionError) or (
        isinstance(error, (ValueError, TypeError, RuntimeError)) and bool(str(error))
    )


def failing_line(error: BaseException) -> str:
    return traceback.extract_tb(error.__traceback__)[-1].line or ""


@contextlib.contextmanager
def _variant(variant: str) -> Iterator[None]:
    try:
        yield
    except Mismatch as mismatch:
        mismatch.variant = variant
        raise


class CaseCheck:
    """Runs launchers on one case and verifies their outputs. `other_inputs` returns that case with different data."""

    def __init__(self, op: Op, inputs: Inputs, other_inputs: Callable[[], Inputs]) -> None:
        self.op, self.inputs, self._other_inputs = op, inputs, other_inputs
        self.expected = Expectation(op, inputs)
        self.interpreted = False  # whether the last `run_as_given` ran a kernel in the interpreter

    def run_as_given(self, impl: Impl, launch: Launch, limited: bool = False) -> None:
        """Run twice in the given layout, with different markers. With `limited`, a large grid raises TooLarge."""
        self.interpreted = False
        with _variant(AS_GIVEN):
            first = self.run(impl, launch, AS_GIVEN, limited=limited)
        with _variant("second run"):
            second = self.run(impl, launch, AS_GIVEN, second=True)
            # A random peer may keep a generator of its own.
            is_repeatable = self.op.repeatable and not (impl.is_peer and self.op.distribution)
            for name, tensor in second.items():
                if is_repeatable and not torch.equal(bits(tensor), bits(first[name])):
                    differs = (bits(tensor) != bits(first[name])).reshape(*tensor.shape, -1).any(-1)
                    hint = ": two runs on the same inputs differ. If they may, declare the op repeatable=False"
                    raise at_elements(name, differs, tensor, first[name], hint)

    def run_repeated_draws(self, launch: Launch) -> int:
        """Call a random op with new seeds each time, test the frequencies, and return the number of draws."""
        if (distribution := self.expected.distribution) is None:
            return 0
        guarded, results = GuardedInputs(self.op, self.inputs, AS_GIVEN), []
        with _variant("repeated draws"), seeded_if_random(self.op):
            for _ in range(distribution.calls(self.interpreted)):
                guarded.fill(self.inputs)
                inputs = guarded.inputs | self._new_seeds()
                with runtime.interpret():
                    results.append(self.expected.outputs(inputs, launch(**inputs))[distribution.name].clone())
            if results:
                distribution.verify_frequencies(*results)
        return sum(result.numel() for result in results)

    def _new_seeds(self) -> Inputs:
        with device():
            seeds = self.op.reseed(**self.inputs) if self.op.reseed else {}
        if not isinstance(seeds, dict) or seeds.keys() - self.inputs.keys():
            found = f"the keys {', '.join(map(str, seeds))}" if isinstance(seeds, dict) else type(seeds).__name__
            raise ValueError(f"reseed returned {found} but must return a dict of some of: {', '.join(self.inputs)}")
        return seeds

    def run_other_variants(self, impl: Impl, launch: Launch) -> dict[str, str]:
        """Run in the other layouts and, on a GPU, on a side stream and in a graph. Return the refusals by variant."""
        variants: dict[str, Callable[[], object]]
        layouts = [] if self.op._is_adopted else [n for n in OTHER_LAYOUTS if changes_layout(self.op, self.inputs, n)]
        variants = {name: functools.partial(self.run, impl, launch, name) for name in layouts}
        if any(tensor.is_cuda for tensor in tensors_in(self.inputs).values()):
            variants["side stream"] = functools.partial(self._on_side_stream, launch)
            variants["graph replay"] = functools.partial(self._replayed, launch)
        refused = {}
        for name, run in variants.items():
            try:
                with _variant(name):
                    run()
            except Exception as error:
                if not isinstance(error, (Refused, CaptureError, Unsupported)) or is_out_of_memory(error):
                    error.add_note(f"This happened in the run with {name}.")
                    raise
                refused[name] = str(error).partition("\n")[0]
        return refused

    def run(self, impl: Impl, launch: Launch, layout: str, second: bool = False, limited: bool = False) -> Outputs:
        guarded = GuardedInputs(self.op, self.inputs, layout)
        self.expected.mark_outputs(guarded.inputs, second)
        guarded.snapshot()
        # A peer may use torch.compile, which would trace the filling with markers.
        allocations = contextlib.nullcontext() if impl.is_peer else MarkedAllocations(second)
        on_launch = functools.partial(self._note_launch, limited)
        try:
            with runtime.interpret(on_launch), allocations, seeded_if_random(self.op):
                result = launch(**guarded.inputs)
        except Exception as error:  # only the launcher's own errors come here, so none of ours counts as a refusal
            if isinstance(error, IndexError) and str(error).startswith("out of bounds"):
                raise Mismatch(str(error), out_of_bounds=True) from error
            if layout != AS_GIVEN and _is_refusal(error):
                raise Refused(str(error) or failing_line(error)) from error
            raise
        return self._verified(guarded, result)

    def _note_launch(self, limited: bool, kernel: str, grid: tuple[int, ...]) -> None:
        self.interpreted = True
        if limited and math.prod(grid) > _MAX_PROGRAMS:
            raise TooLarge

    def _verified(self, guarded: GuardedInputs, result: Any) -> Outputs:
        outputs = self.expected.outputs(guarded.inputs, result)
        guarded.verify()
        self.expected.verify(outputs)
        return outputs

    def _with_other_data(self) -> GuardedInputs:
        """Make buffers that hold different data until `_load_real_data` is called."""
        guarded, other = GuardedInputs(self.op, self.inputs, AS_GIVEN), self._other_inputs()
        if _captured_state(other) == _captured_state(self.inputs):
            guarded.fill(map_tensors(self._unlike_the_real_data, other))
        return guarded

    def _unlike_the_real_data(self, path: str, tensor: torch.Tensor) -> torch.Tensor:
        """An example is the same for every seed, so its floats are rotated. Its integers may be indices, and stay."""
        is_same = tensor.is_floating_point() and torch.equal(bits(tensor), bits(tensors_in(self.inputs)[path]))
        return bits(tensor).roll(1).view(tensor.dtype) if is_same and tensor.dim() else tensor

    def _load_real_data(self, guarded: GuardedInputs) -> None:
        guarded.fill(self.inputs)
        self.expected.mark_outputs(guarded.inputs)
        guarded.snapshot()

    def _on_side_stream(self, launch: Launch) -> None:
        """The real data arrives after a delay, so a kernel launched on any other stream reads the wrong data."""
        guarded, stream = self._with_other_data(), side_stream()
        with torch.cuda.stream(stream):
            torch.cuda.synchronize()
            guarded.snapshot()  # allocates now, because an allocation after the delay could wait for it
            keep_gpu_busy(microseconds=3000)
            self._load_real_data(guarded)
            with seeded_if_random(self.op):
                result = launch(**guarded.inputs)
        torch.cuda.synchronize()
        self._verified(guarded, result)

    def _replayed(self, launch: Launch) -> None:
        guarded = self._with_other_data()
        launch(**guarded.inputs)  # warms up as an engine does, on data that the replay will not see
        graph, result = capture(lambda: launch(**guarded.inputs))
        self._load_real_data(guarded)
        graph.replay()
        self._verified(guarded, result)


def _captured_state(inputs: Inputs) -> str:
    """Describe what a graph fixes at capture: everything but the tensors' contents."""
    return repr(map_tensors(lambda _, tensor: (tensor.shape, tensor.dtype), inputs))
