"""Check that a step gives the same results with graphs on and off, then time both."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from serving_kernels.graphs import GraphRunner

from ..checking import Mismatch, assert_close
from ..common import interleaved, map_tensors, tensors_in
from ..declaring import device, seeded
from ._result import StepTiming

Clock = Callable[[], float]  # in seconds
Compare = Callable[[Any, Any], object]

_STEPS_PER_SAMPLE = 4


@dataclass(frozen=True)
class Phase:
    """What to time in prefill or in decode. `sizes` holds the captured size that each of `tokens` is padded to."""

    name: str
    step: Callable[..., Any]
    inputs: Callable[[int], dict[str, torch.Tensor]]
    tokens: list[int]
    sizes: list[int]
    padding: Mapping[str, float] | None


def wait_for_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def require_agreement(compare: Compare, got: Any, expected: Any, impl: str, case: dict[str, Any]) -> None:
    try:
        verdict = compare(got, expected)
    except AssertionError as error:
        mismatch = error if isinstance(error, Mismatch) else Mismatch(str(error) or "an assert in compare failed")
        mismatch.impl, mismatch.case = impl, case
        raise mismatch from (None if mismatch is error else error)
    if verdict is not None:
        raise TypeError(f"compare returned {verdict!r}, but must return None or raise AssertionError")


def close_results(got: Any, expected: Any, rtol: float | None, atol: float | None) -> None:
    ours, theirs = tensors_in(got, "result"), tensors_in(expected, "result")
    if ours.keys() != theirs.keys():
        raise Mismatch(f"it returns {list(ours)} but should return {list(theirs)}")
    for name in theirs:
        assert_close(ours[name], theirs[name], name=name, rtol=rtol, atol=atol)


def time_steps(name: str, phases: Sequence[Phase], compare: Compare, rounds: int, clock: Clock) -> list[StepTiming]:
    cases, samplers = [], []
    for phase in phases:
        batches = [_batch(phase, tokens) for tokens in phase.tokens]
        off, on = (GraphRunner(phase.step, batches[0], sizes, padding=phase.padding) for sizes in ([], phase.sizes))
        for tokens, size, batch in zip(phase.tokens, phase.sizes, batches, strict=True):
            # Copied, since the step may return a buffer that it writes again.
            expected = map_tensors(lambda _, tensor: tensor.clone(), off(**batch))
            if not tensors_in(expected):
                raise ValueError(f"{name} returns no tensor, so graphs on cannot be checked against graphs off")
            case = {"phase": phase.name, "tokens": tokens}
            require_agreement(compare, on(**batch), expected, f"{name} with graphs on", case)
            cases.append((phase.name, tokens, size))
            samplers += [functools.partial(_sample, runner, batch, clock) for runner in (off, on)]
    # All cases share the rounds, so that each one's samples span the whole run and its drift.
    samples = interleaved(samplers, rounds)
    return [StepTiming(*case, off, on) for case, off, on in zip(cases, samples[::2], samples[1::2], strict=True)]


def _batch(phase: Phase, tokens: int) -> dict[str, torch.Tensor]:
    with seeded(tokens, device()), device():
        batch = phase.inputs(tokens)
    if not isinstance(batch, Mapping):
        raise TypeError(f"inputs returned {type(batch).__name__} but must return a dict of tensors by argument name")
    for name, value in batch.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"inputs gave {type(value).__name__} for {name}, but each input must be a tensor")
        if value.shape[:1] != (tokens,):
            raise ValueError(f"inputs({tokens}) gave {name} the shape {list(value.shape)}, but it needs {tokens} rows")
        if value.device != device():
            raise ValueError(f"inputs put {name} on {value.device}, but it must be on {device()}")
    return dict(batch)


def _sample(runner: GraphRunner, batch: dict[str, torch.Tensor], clock: Clock) -> float:
    runner(**batch)  # not timed, because the caches still hold the previous sample's data
    wait_for_device()
    start = clock()
    for _ in range(_STEPS_PER_SAMPLE):
        runner(**batch)
        wait_for_device()  # an engine also waits for one step's tokens before it can mask the next
    return (clock() - start) * 1e6 / _STEPS_PER_SAMPLE
