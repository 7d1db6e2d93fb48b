"""`wb.compare_graphs` and `wb.compare_generations`: check the arguments, then measure or find the recording."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from serving_kernels.graphs import capture_sizes
from serving_kernels.tooling import PHASES
from serving_kernels.tooling import arguments as argument

from .. import graph_bench
from ..common import this_machine
from ..declaring import portable_fingerprint
from ..graph_bench import Clock, Compare, Generate, GenerationComparison, GraphComparison, Phase
from ..isolation import gpu_lock
from ..storage import record_comparison, recorded_comparison

Counts = int | Iterable[int]
Function = Callable[..., Any]


def _clock() -> Clock | None:
    """The wall clock, or None without a GPU, since timings on a CPU would be meaningless."""
    return time.perf_counter if torch.cuda.is_available() else None


def compare_graphs(
    step: Function | Mapping[str, Function],
    inputs: Function | Mapping[str, Function],
    *,
    prefill: Counts = (),
    decode: Counts = (),
    name: str | None = None,
    sizes: Iterable[int] | Mapping[str, Iterable[int]] | None = None,
    padding: Mapping[str, float] | None = None,
    compare: Compare | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    rounds: int = 21,
) -> GraphComparison:
    """Check that a step gives the same results with CUDA graphs on and off, then time both.

    The step is called as `step(**inputs(tokens), live_tokens=...)`. `step`, `inputs` and `sizes` may each be a dict
    by phase. Without a GPU nothing is run: the result is the recorded one, or empty.

    prefill, decode: the numbers of tokens to time. Those between the captured sizes pay for their padding.
    sizes: the captured sizes, by default those of `capture_sizes`.
    padding: as in `GraphRunner`.
    compare: `(on, off)`, which raises AssertionError, in place of `assert_close` with `rtol` and `atol`.
    """
    asked = {phase: _counts(phase, counts) for phase, counts in zip(PHASES, (prefill, decode), strict=True)}
    phases = [
        Phase(phase, _function("step", step, phase), _function("inputs", inputs, phase), tokens,
              _padded(phase, tokens, _of_phase("sizes", sizes, phase)), padding)
        for phase, tokens in asked.items()
        if tokens
    ]  # fmt: skip
    if not phases:
        raise ValueError("prefill and decode are both empty, but one needs numbers of tokens, such as decode=[1, 13]")
    if compare is not None and (rtol, atol) != (None, None):
        raise ValueError("rtol and atol are for the default comparison, but compare replaces it")
    first = phases[0].step
    name = _name(getattr(first, "__name__", type(first).__name__) if name is None else name)
    check = _function("compare", compare or functools.partial(graph_bench.close_results, rtol=rtol, atol=atol))
    rounds = argument.integer("rounds", rounds, 5)
    # Hash before anything runs, since running may change the state that the step refers to.
    source = portable_fingerprint(*(part for phase in phases for part in vars(phase).values()))
    if (clock := _clock()) is None:
        return recorded_comparison(GraphComparison(name, this_machine(), source))
    with gpu_lock():
        timings = graph_bench.time_steps(name, phases, check, rounds, clock)
    record_comparison(result := GraphComparison(name, this_machine(), source, timings))
    return result


def compare_generations(
    variants: Mapping[str, Generate], *, name: str = "generate", compare: Compare | None = None, rounds: int = 21
) -> GenerationComparison:
    """Check that generator functions give the same tokens, then time them, with ratios to the first.

    A variant takes no arguments, and at each step yields the new token of each request that is still running.
    Its first runs are not timed, and one that raises ImportError is left out. Without a GPU nothing is run: the
    result is the recorded one, or empty.

    compare: `(steps, the first variant's steps)`, which raises AssertionError, in place of equality.
    """
    if not isinstance(variants, Mapping) or not variants:
        raise TypeError(f"variants is {variants!r} but must be a dict of generator functions by name")
    variants = {_name(key): _function(f"variants[{key!r}]", generate) for key, generate in variants.items()}
    name, check = _name(name), _function("compare", compare or graph_bench.same_tokens)
    rounds = argument.integer("rounds", rounds, 5)
    source = portable_fingerprint(*variants, *variants.values())
    if (clock := _clock()) is None:
        return recorded_comparison(GenerationComparison(name, this_machine(), source))
    with gpu_lock():
        timings, left_out = graph_bench.time_generations(variants, check, rounds, clock)
    record_comparison(result := GenerationComparison(name, this_machine(), source, timings, left_out))
    return result


def _name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a name is {name!r} but must be a string")
    return name


def _counts(name: str, counts: Counts) -> list[int]:
    listed = counts if isinstance(counts, Iterable) else [counts]
    return sorted({argument.integer(f"a number in {name}", count, 1, 2**22) for count in listed})


def _of_phase(name: str, value: Any, phase: str) -> Any:
    if not isinstance(value, Mapping):
        return value
    if phase not in value or not value.keys() <= set(PHASES):
        raise ValueError(f"{name} has {list(value)}, but its keys must be phases, with {phase!r} among them")
    return value[phase]


def _function(name: str, value: Any, phase: str | None = None) -> Function:
    function = value if phase is None else _of_phase(name, value, phase)
    if not callable(function):
        raise TypeError(f"{name} is {type(function).__name__} but must be a function")
    return function


def _padded(phase: str, tokens: list[int], sizes: Iterable[int] | None) -> list[int]:
    if not isinstance(sizes, Iterable | None):
        raise TypeError(f"sizes is {sizes!r} but must be a list, such as capture_sizes gives")
    # Decode's list ends at its limit, even an irregular one. Set that so high that nothing is padded to it.
    captured = capture_sizes(2 * tokens[-1] + 4, phase=phase) if sizes is None else _counts("sizes", sizes)
    if tokens[-1] > max(captured, default=0):
        raise ValueError(f"{phase} has {tokens[-1]} tokens, but sizes has none as large, so no graph would run")
    return [min(size for size in captured if size >= count) for count in tokens]
