"""`Calls`: recorded calls, grouped by signature and sampled within a memory limit."""

import hashlib
import inspect
import os
import random
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..common import Displayable
from . import _file
from ._sample import LiveCall, Pool, Sample, nbytes
from ._signature import Signature
from ._values import frozen

_MAPPED = " (mapped)"


class Calls(Displayable):
    """The result of `record_calls`. Pass it to a command as `tensors=`, or to `adopt` as the example.

    Iterating gives the arguments of each call that was kept, as a dict with new CPU tensors, and `len` counts those.
    """

    def __init__(self, target: str, max_bytes: int, samples: int) -> None:
        self._target, self._max_bytes, self._max_samples = target, max_bytes, samples
        self._signatures: dict[str, Signature] = {}
        # Arguments that the caller never passed, which an op need not take: the target's defaults, and `result`.
        self._optional: set[str] = set()
        self._pool, self._random = Pool(), random.Random(0)

    def __len__(self) -> int:
        return len(self._samples())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (sample.on(torch.device("cpu")) for sample in self._samples())

    @property
    def count(self) -> int:
        """The number of calls that were seen, whether or not their values were kept."""
        return sum(signature.count for signature in self._signatures.values())

    @property
    def nbytes(self) -> int:
        """The memory that the kept values take."""
        return self._pool.nbytes

    def map(self, function: Callable[..., Mapping[str, Any] | None]) -> "Calls":
        """Make new calls with other arguments, such as those of an op.

        `function` takes any of the recorded arguments by name, with tensors on the CPU. It returns the new arguments as
        a dict, or None to leave that call out.
        """
        self._require_values()
        mapped = Calls(self._target.removesuffix(_MAPPED) + _MAPPED, self._max_bytes, self._max_samples)
        for key, old in self._signatures.items():
            if not old.samples:
                mapped._signatures[f"without values {key}"] = old
            for index, sample in enumerate(old.samples):
                arguments = function(**_taken_by(function, sample.on(torch.device("cpu"))))
                if arguments is None:
                    continue
                if not isinstance(arguments, Mapping):
                    kind = type(arguments).__name__
                    raise TypeError(f"the function returned {kind} but must return a dict of arguments, or None")
                call = LiveCall(frozen(dict(arguments)))
                # Each sample stands for an equal share of its signature's calls.
                new = mapped._count(call, len(range(index, old.count, len(old.samples))))
                if mapped._wants_sample(new, call):
                    mapped._keep(new, call.copied())
                new.is_limited |= old.is_limited
        return mapped

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which `Calls.load` and the `tensors=` of every command read."""
        self._require_values()
        settings = {"target": self._target, "max_bytes": self._max_bytes, "samples": self._max_samples}
        _file.write(Path(path).expanduser(), settings, self._optional, list(self._signatures.values()))

    @classmethod
    def _of(cls, target: str, arguments: dict[str, Any]) -> "Calls":
        """One call with these arguments."""
        call = LiveCall(arguments)
        calls = cls(target, call.nbytes, 1)
        calls._keep(calls._count(call), call.copied())
        return calls

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calls":
        """Read a file that `save` wrote."""
        settings, optional, signatures = _file.read(Path(path).expanduser())
        calls = cls(**settings)
        calls._optional, calls._signatures = optional, {str(i): each for i, each in enumerate(signatures)}
        for sample in calls._samples():
            calls._pool.add(sample)
        return calls

    @property
    def _is_mapped(self) -> bool:
        return self._target.endswith(_MAPPED)

    def _samples(self) -> list[Sample]:
        return [sample for signature in self._signatures.values() for sample in signature.samples]

    def _losses(self) -> list[str]:
        """Say what was not kept, and how to get it."""
        signatures, losses = self._signatures.values(), []
        if not signatures and self._is_mapped:
            return ["The function that was given to `map` returned None for every call."]
        if not signatures:
            return [
                f"No call of {self._target} was recorded. Only calls inside the `with` block are seen, and not those in"
                " compiled code, in graph replays, or through a reference that an object or a closure took earlier."
            ]
        if limited := [signature for signature in signatures if signature.is_limited]:
            empty = sum(not signature.samples for signature in limited)
            losses.append(
                f"The memory limit (max_bytes={self._max_bytes:,}) left {empty} of {len(signatures)} signatures without"
                f" values, and {len(limited) - empty} with fewer samples."
            )
        if captured := sum(signature.captured for signature in signatures):
            losses.append(
                f"{captured} of {self.count} calls came during CUDA graph capture, where values cannot be copied."
                " Run those steps without graphs to get them."
            )
        return losses

    def _require_values(self) -> None:
        if not len(self):
            raise ValueError(" ".join(["The calls hold no values.", *self._losses()]))

    def _digest(self) -> str:
        """A hash of the content. Each block of memory was hashed once, when it was copied."""
        return hashlib.sha256("\n".join(sample.content for sample in self._samples()).encode()).hexdigest()

    def _count(self, call: LiveCall, times: int = 1) -> Signature:
        if (key := call.signature()) not in self._signatures:
            self._signatures[key] = Signature(call.outline())
        self._signatures[key].count += times
        return self._signatures[key]

    def _wants_sample(self, signature: Signature, call: LiveCall) -> bool:
        """Reservoir sampling: every call has the same chance, so the samples come from all layers and steps."""
        signature.is_limited |= call.nbytes > self._max_bytes
        if signature.is_limited and (not signature.samples or self.nbytes + call.nbytes > self._max_bytes):
            return False  # a copy would most likely be thrown away again
        seen = signature.count - signature.captured
        return len(signature.samples) < self._max_samples or self._random.randrange(seen) < self._max_samples

    def _keep(self, signature: Signature, sample: Sample) -> None:
        if any(sample.content == kept.content for kept in signature.samples):
            return
        samples = signature.samples
        replaced = samples.pop(self._random.randrange(len(samples))) if len(samples) == self._max_samples else None
        samples.append(sample)
        self._pool.add(sample)
        if replaced:
            self._pool.remove(replaced)
        is_first = len(samples) == 1 and not replaced
        if self.nbytes > self._max_bytes and not (is_first and self._make_room()):
            self._drop_last(signature)
            if replaced:
                samples.append(replaced)
                self._pool.add(replaced)

    def _drop_last(self, signature: Signature) -> None:
        self._pool.remove(signature.samples.pop())
        signature.is_limited = True

    def _make_room(self) -> bool:
        """Give up other signatures' further samples for a new signature's first one, if that is enough."""
        signatures = self._signatures.values()
        if nbytes(sample for signature in signatures for sample in signature.samples[:1]) > self._max_bytes:
            return False
        while self.nbytes > self._max_bytes:
            self._drop_last(max(signatures, key=lambda signature: nbytes(signature.samples[1:])))
        return True


def _taken_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    for parameter in parameters:
        is_required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        if is_required and parameter.name not in arguments:
            hint = ". Record with results=True to get it" * (parameter.name == "result")
            raise ValueError(f"the function takes {parameter.name}, but the calls have: {', '.join(arguments)}{hint}")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return arguments
    return {parameter.name: arguments[parameter.name] for parameter in parameters if parameter.name in arguments}
