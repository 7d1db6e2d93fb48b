"""Check that several ways to generate give the same tokens, then time each token of each."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..checking import Mismatch
from ..common import interleaved
from ._result import Generations
from ._steps import Clock, Compare, require_agreement, wait_for_device

Generate = Callable[[], Iterator[Any]]
Steps = list[list[Any]]


def same_tokens(got: Steps, expected: Steps) -> None:
    for step, (ours, theirs) in enumerate(itertools.zip_longest(got, expected)):
        if ours != theirs:
            raise Mismatch(f"step {step} yields {ours or []} but should yield {theirs or []}")


def time_generations(
    variants: Mapping[str, Generate], compare: Compare, rounds: int, clock: Clock
) -> tuple[list[Generations], list[str]]:
    """Return the samples of each variant, and the reasons why any were left out."""
    outputs, left_out = {}, []
    for name, generate in variants.items():
        try:
            outputs[name], _ = _run(name, generate, clock)
        except ImportError as error:
            left_out.append(f"{name}: {str(error).strip().partition(chr(10))[0]}")
    counts = {name: _counts(name, steps) for name, steps in outputs.items()}
    for name in list(outputs)[1:]:
        require_agreement(compare, outputs[name], next(iter(outputs.values())), name, {})
    waits: dict[str, list[list[float]]] = {name: [] for name in outputs}

    def sample(name: str) -> float:
        steps, taken = _run(name, variants[name], clock)
        if list(map(len, steps)) != counts[name]:
            raise ValueError(f"{name} yields different numbers of tokens when repeated, so rounds would differ")
        waits[name].append(taken)
        return sum(taken)

    interleaved([functools.partial(sample, name) for name in outputs], rounds)
    return [Generations(name, counts[name], waits[name][-rounds:]) for name in outputs], left_out


def _run(name: str, generate: Generate, clock: Clock) -> tuple[Steps, list[float]]:
    steps = []
    wait_for_device()
    timestamps = [clock()]
    if not isinstance(stream := generate(), Iterator):
        raise TypeError(f"{name} returned {type(stream).__name__} but must yield its tokens as they come")
    for tokens in stream:
        # A token has arrived only once the host has it, so copy it to the host before reading the clock.
        on_host = _on_host(tokens)
        timestamps.append(clock())
        steps.append(on_host if isinstance(on_host, list) else [on_host])
    return steps, [round((end - start) * 1e6, 2) for start, end in itertools.pairwise(timestamps)]


def _on_host(tokens: Any) -> Any:
    if isinstance(tokens, (list, tuple)):
        return list(map(_on_host, tokens))
    return tokens.tolist() if hasattr(tokens, "tolist") else tokens


def _counts(name: str, steps: Steps) -> list[int]:
    counts = list(map(len, steps))
    if len(counts) < 2:
        raise ValueError(f"{name} must yield at least twice, or there is no time between tokens")
    if any(token is None for step in steps for token in step):
        raise TypeError(f"{name} yields None but must yield tokens, so that the variants can be compared")
    for step, (before, now) in enumerate(itertools.pairwise([counts[0], *counts])):
        if not 0 < now <= before:
            raise ValueError(
                f"{name} yields {now} tokens at step {step}, but must yield one for each running request, "
                "and requests may end but not join"
            )
    return counts
