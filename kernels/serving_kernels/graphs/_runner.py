"""Run a step on any number of tokens, using CUDA graphs captured at a few batch sizes."""

import bisect
import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ..runtime import arguments as check
from ..runtime.torch_private import current_stream_handle, tree_flatten, version_counter
from ._capture import CaptureError
from ._inputs import Inputs
from ._policy import GraphPolicy
from ._replay import Recorder, is_capturing, run_as_capturing
from ._results import batched_leaves
from ._sizes import PHASES, capture_sizes


class GraphRunner:
    """Captures `function(**inputs, live_tokens=count)` in a CUDA graph at each size, and replays it for any batch.

    Each input has a row for each token, and `count` is an int32 tensor of one element on their device. A batch is
    padded to the next size, and runs eagerly above the largest. Warm-up and capture see only padding and a count of 0.

    examples: tensors that give each input's dtype, device and row shape. Their contents and row counts do not matter.
    sizes: the batch sizes to capture, or one number, which stands for `capture_sizes(number, phase=phase)`.
    policy: if it turns graphs off for `phase`, nothing is captured and every call is eager.
    padding: the value of each input's padding rows, by name. The default is 0.
    copy: if False, a call returns views of the graph's outputs, which the next call overwrites.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        examples: Mapping[str, torch.Tensor],
        sizes: int | Iterable[int],
        *,
        policy: GraphPolicy | None = None,
        phase: str | None = None,
        padding: Mapping[str, float] | None = None,
        copy: bool = True,
    ) -> None:
        if not callable(function):
            raise TypeError(f"function is {type(function).__name__} but must be callable")
        _check_not_capturing()
        self._function, self._copy, self._sizes = function, copy, _sizes_to_capture(sizes, policy, phase)
        self._inputs = Inputs(examples, {} if padding is None else padding)
        self._device = device = self._inputs.device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._buffers = self._inputs.buffers(max(self._sizes, default=0))
        with torch.inference_mode(False):
            self._live, self._count = torch.zeros(1, dtype=torch.int32, device=device), 0
        self._lock = threading.Lock()
        if self._sizes:
            with torch.no_grad():
                self._capture_all()

    @property
    def sizes(self) -> tuple[int, ...]:
        """The sizes that batches are padded to, in ascending order. It is empty if the policy turns graphs off."""
        return self._sizes

    @property
    def uses_graphs(self) -> bool:
        """Whether calls replay CUDA graphs. It is False without sizes, and on a CPU, which runs padded eager calls."""
        return bool(self._sizes) and self._stream is not None

    def __call__(self, /, **inputs: torch.Tensor) -> Any:
        """Run the function on a batch, whose inputs are passed by name, and return its results without the padding."""
        rows = self._inputs.rows_of(inputs)
        _check_not_capturing()
        # Eager calls take the lock too: they share the count, and the function's own state, with the graphs.
        with self._lock, torch.no_grad():
            self._follow_current_stream()
            if rows != self._count:
                self._count = -1  # marks the count as unknown, in case the next line is interrupted
                self._live.fill_(rows)
                self._count = rows
            if self._sizes and rows <= self._sizes[-1]:
                return self._replay(inputs, rows, self._sizes[bisect.bisect_left(self._sizes, rows)])
            if self._stream is None:
                return self._function(**inputs, live_tokens=self._live)
            with torch.cuda.device(self._device.index):
                return self._function(**inputs, live_tokens=self._live)

    def _replay(self, inputs: dict[str, torch.Tensor], rows: int, size: int) -> Any:
        for name, buffer in self._buffers.items():
            buffer[:rows].copy_(inputs[name])
            if rows < size:
                buffer[rows:size].fill_(self._inputs.padding[name])
        replay, leaves, structure = self._graphs[size]
        replay()
        if rows < size:
            leaves = [leaf[:rows] if cut else leaf for leaf, cut in zip(leaves, self._batched, strict=True)]
        if self._copy:
            leaves = [None if leaf is None else leaf.clone() for leaf in leaves]
        return structure.unflatten(leaves)

    def _follow_current_stream(self) -> None:
        if self._stream is None or current_stream_handle(self._device.index) == self._stream.cuda_stream:
            return
        stream = torch.cuda.current_stream(self._device)
        stream.wait_stream(self._stream)  # the old stream may still be using the buffers and the pool
        for tensor in (self._live, *self._buffers.values()):
            tensor.record_stream(stream)
        self._stream = stream

    def _work(self, size: int) -> Callable[[], Any]:
        inputs = {name: buffer[:size] for name, buffer in self._buffers.items()}
        return functools.partial(self._function, **inputs, live_tokens=self._live)

    def _capture_all(self) -> None:
        self._recorder, self._graphs, results = Recorder(self._device), {}, {}
        versions = {name: (t, version_counter(t)) for name, t in (self._buffers | {"live_tokens": self._live}).items()}
        for size in reversed(self._sizes):  # smaller graphs can then reuse the largest one's memory
            try:
                replay, results[size] = self._recorder.record(self._work(size))
            except CaptureError as error:
                raise CaptureError(
                    f"the function ran at {size} rows, but {error}. While is_capturing(), it must not wait for the "
                    "GPU, as .item(), .tolist() and a branch on a tensor do"
                ) from error.__cause__
            self._graphs[size] = (replay, *tree_flatten(results[size]))
            if written := [name for name, (tensor, version) in versions.items() if version_counter(tensor) != version]:
                raise ValueError(f"the function writes to {written[0]}, which is the runner's own; return a new tensor")
        if len(results) == 1 and size > 1:
            with torch.cuda.device(self._device if self.uses_graphs else -1):
                results[size - 1] = run_as_capturing(self._work(size - 1))
        self._batched = batched_leaves(results, self._device)


def _sizes_to_capture(sizes: int | Iterable[int], policy: GraphPolicy | None, phase: str | None) -> tuple[int, ...]:
    if policy is not None and not isinstance(policy, GraphPolicy):
        raise TypeError(f"policy is {type(policy).__name__} but must be a GraphPolicy")
    if phase is not None or policy is not None:
        check.one_of("phase", phase, PHASES)
    phase = phase or "decode"
    if not isinstance(sizes, Iterable):
        sizes = capture_sizes(check.integer("sizes", sizes, 1), phase=phase)
    ascending = sorted({check.integer("a size in sizes", size, 1) for size in sizes})
    return tuple(ascending) if policy is None or policy.enabled(phase) else ()


def _check_not_capturing() -> None:
    if is_capturing() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        raise RuntimeError("a GraphRunner cannot be used inside a capture; call its function there instead")
