"""The ways in which one launcher is run on one case."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from serving_kernels import runtime
from serving_kernels.graphs import CaptureError

from ..common import bits, capture, is_out_of_memory, keep_gpu_busy, map_tensors, side_stream, tensors_in
from ..declaring import Impl, Inputs, Op, PoisonedAllocations, TooLarge, Unsupported
from ._expectation import Expectation, Outputs
from ._layouts import AS_GIVEN, LAYOUTS, Guarded
from ._mismatch import Mismatch, at_elements

Launch = Callable[..., Any]

# The interpreter takes milliseconds a program.
_MOST_PROGRAMS = 128


def is_refusal(error: Exception) -> bool:
    """A deliberate error about the arguments, rather than a crash or a failure to compile."""
    if isinstance(error, (Mismatch, runtime.NoGpuError, runtime.CompileError)) or "CUDA error" in str(error):
        return False
    return isinstance(error, (ValueError, TypeError, AssertionError, RuntimeError)) and bool(str(error))


@contextlib.contextmanager
def _named(variant: str) -> Iterator[None]:
    try:
        yield
    except Mismatch as mismatch:
        mismatch.variant = variant
        raise


class Trials:
    """`other_inputs` gives the same case with different data."""

    def __init__(self, op: Op, inputs: Inputs, other_inputs: Callable[[], Inputs]) -> None:
        self.op, self.inputs, self._other_inputs = op, inputs, other_inputs
        self.expected = Expectation(op, inputs)
        self.interpreted = False  # whether the last gate ran a kernel in the interpreter

    def gate(self, impl: Impl, launch: Launch, limited: bool = False) -> None:
        """Twice in the given layout, with different poison. `limited` raises TooLarge rather than take long."""
        self.interpreted = False
        with _named(AS_GIVEN):
            first = self._run(impl, launch, AS_GIVEN, limited=limited)
        with _named("second run"):
            second = self._run(impl, launch, AS_GIVEN, second=True)
            for name, tensor in second.items():
                if self.op.repeatable and not torch.equal(bits(tensor), bits(first[name])):
                    differs = (bits(tensor) != bits(first[name])).reshape(*tensor.shape, -1).any(-1)
                    hint = ": two runs on the same inputs differ. If they may, declare the op repeatable=False"
                    raise at_elements(name, differs, tensor, first[name], hint)

    def stress(self, impl: Impl, launch: Launch) -> dict[str, str]:
        """The other layouts and, on a GPU, a side stream and a graph. Returns what was refused, and why."""
        trials: dict[str, Callable[[], object]] = {
            name: functools.partial(self._run, impl, launch, name) for name in LAYOUTS if name != AS_GIVEN
        }
        if any(tensor.is_cuda for tensor in tensors_in(self.inputs).values()):
            trials["side stream"] = functools.partial(self._on_side_stream, launch)
            trials["graph replay"] = functools.partial(self._replayed, launch)
        refused = {}
        for name, trial in trials.items():
            try:
                with _named(name):
                    trial()
            except Exception as error:
                declined = is_refusal(error) if name in LAYOUTS else isinstance(error, (CaptureError, Unsupported))
                if not declined or is_out_of_memory(error):
                    error.add_note(f"This happened in the trial with {name}.")
                    raise
                refused[name] = str(error).partition("\n")[0]
        return refused

    def _run(self, impl: Impl, launch: Launch, layout: str, second: bool = False, limited: bool = False) -> Outputs:
        guarded = Guarded(self.op, self.inputs, layout)
        self.expected.poison(guarded.inputs, second)
        guarded.seal()
        # A peer may use torch.compile, which would trace the poisoning.
        allocations = contextlib.nullcontext() if impl.is_peer else PoisonedAllocations(second)
        try:
            with runtime.interpret(functools.partial(self._note_launch, limited)), allocations:
                result = launch(**guarded.inputs)
        except IndexError as error:
            if str(error).startswith("out of bounds"):
                raise Mismatch(str(error), out_of_bounds=True) from error
            raise
        return self._verified(guarded, result)

    def _note_launch(self, limited: bool, kernel: str, grid: tuple[int, ...]) -> None:
        self.interpreted = True
        if limited and math.prod(grid) > _MOST_PROGRAMS:
            raise TooLarge

    def _verified(self, guarded: Guarded, result: Any) -> Outputs:
        outputs = self.expected.outputs(guarded.inputs, result)
        guarded.verify()
        self.expected.verify(outputs)
        return outputs

    def _decoy(self) -> Guarded:
        """Buffers that hold other data for now."""
        guarded, other = Guarded(self.op, self.inputs, AS_GIVEN), self._other_inputs()
        if _outline(other) == _outline(self.inputs):
            guarded.fill(other)
        return guarded

    def _load_real_data(self, guarded: Guarded) -> None:
        guarded.fill(self.inputs)
        self.expected.poison(guarded.inputs)
        guarded.seal()

    def _on_side_stream(self, launch: Launch) -> None:
        """The data arrives late, so a kernel launched on any other stream sees the decoy."""
        guarded, stream = self._decoy(), side_stream()
        with torch.cuda.stream(stream):
            torch.cuda.synchronize()
            guarded.seal()  # allocates now, since an allocation behind the delay could wait for it
            keep_gpu_busy(microseconds=3000)
            self._load_real_data(guarded)
            result = launch(**guarded.inputs)
        torch.cuda.synchronize()
        self._verified(guarded, result)

    def _replayed(self, launch: Launch) -> None:
        guarded = self._decoy()
        launch(**guarded.inputs)  # as an engine warms up, on data that the replay will not see
        graph, result = capture(lambda: launch(**guarded.inputs))
        self._load_real_data(guarded)
        graph.replay()
        self._verified(guarded, result)


def _outline(inputs: Inputs) -> str:
    """What a graph freezes: everything but the tensors' contents."""
    return repr(map_tensors(lambda _, tensor: (tensor.shape, tensor.dtype), inputs))
