"""`record_calls`: watch a target, and copy some of its calls."""

import contextlib
import contextvars
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from serving_kernels.tooling import arguments as argument

from ._calls import Calls
from ._sample import LiveCall
from ._targets import intercepted
from ._values import frozen

# Copying uses torch, whose functions may be a target too.
_is_copying = contextvars.ContextVar("is_copying", default=False)


@contextlib.contextmanager
def record_calls(target: Any, *, max_bytes: int = 2**30, samples: int = 8, results: bool = False) -> Iterator[Calls]:
    """Record the calls of `target` inside a `with` block, which gives the `Calls`. The calls run as usual.

    Calls are grouped by their shapes, strides, dtypes, aliasing and non-tensor arguments, and counted. A random sample
    of each group is copied to CPU memory, as it was before the call. During CUDA graph capture a call is counted but
    not copied. Graph replays and code under `torch.compile` are not seen.

    target: an nn.Module, an nn.Module class, a Triton kernel, or a dotted name such as "serving_kernels.topk_route".
    max_bytes: the most memory to keep, 1 GiB by default. Equal tensors count once. A warning says what did not fit.
    samples: the most calls to keep of each group.
    results: True also keeps what each call returned, as an argument named `result`.
    """
    max_bytes, samples = argument.integer("max_bytes", max_bytes, 0, 2**63), argument.integer("samples", samples, 1)
    recorder = _Recorder(Calls("", max_bytes, samples), results)
    calls = recorder.calls
    calls._target, interception = intercepted(target, recorder.observe)
    try:
        with interception:
            yield calls
    finally:
        recorder.is_open = False  # a caller may have kept a reference to the wrapper
    if calls._losses():
        warnings.warn(" ".join(calls._losses()), stacklevel=3)


class _Recorder:
    def __init__(self, calls: Calls, keeps_results: bool) -> None:
        self.calls, self.is_open, self._keeps_results = calls, True, keeps_results
        self._passed: set[str] = set()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def _copying(self) -> Iterator[None]:
        token = _is_copying.set(True)
        try:
            with self._lock:
                yield
        finally:
            _is_copying.reset(token)

    def observe(
        self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        if not self.is_open or _is_copying.get() or (arguments := self._by_name(signature, args, kwargs)) is None:
            return run()
        with self._copying():
            call = LiveCall(frozen(arguments))
            group, sample = self.calls._count(call), None
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                group.captured += 1  # nothing has been computed, and a copy would end the capture
            elif self.calls._wants_sample(group, call):
                sample = call.copied()
                if not self._keeps_results:
                    self.calls._keep(group, sample)  # at once, since a call that fails is worth having
        result = run()
        if sample is not None and self._keeps_results:
            with self._copying():
                returned = LiveCall({"result": frozen(result)})
                if returned.nbytes > self.calls._max_bytes:
                    group.is_limited = True
                else:
                    self.calls._keep(group, sample.joined(returned.copied()))
        return result

    def _by_name(
        self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Any] | None:
        """The arguments and defaults in the signature's order, or None if they do not fit, so that the call fails."""
        try:
            bound = signature.bind_partial(*args, **kwargs).arguments
        except TypeError:
            return None
        named: dict[str, Any] = {}
        defaults = set()
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                named |= {f"arg{index}": value for index, value in enumerate(bound.get(name, ()), len(named))}
            elif parameter.kind is parameter.VAR_KEYWORD:
                named |= bound.get(name, {})
            elif name in bound:
                named[name] = bound[name]
            elif parameter.default is not parameter.empty:
                named[name] = parameter.default
                defaults.add(name)
        if self._keeps_results and "result" in named:
            raise ValueError(f"{self.calls._target} has an argument named result, so record it without results=True")
        self._passed |= named.keys() - defaults
        self.calls._optional = (self.calls._optional | defaults | {"result"}) - self._passed
        return named
