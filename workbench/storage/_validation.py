"""Build a result from its saved fields, and refuse one that could not be shown. Errors name the field."""

import functools
import json
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from serving_kernels.tooling import PHASES

from ..declaring import label
from ..graph_bench import GenerationComparison, GraphComparison
from ..profiling import UNITS, Profile
from ..timing import Bench, Floors
from ..tuning import Sweep

_TIMED = ("confirmed", "timed", "dropped")
_UNTIMED = ("rejected", "not tried", "passed", "compiled")


@functools.cache
def _adapter(kind: type) -> Any:
    import pydantic  # slow to import

    config = pydantic.ConfigDict(strict=True, extra="forbid")
    return pydantic.TypeAdapter(list[kind], config=config)  # type: ignore[valid-type]


def validated(kind: type, fields: dict[str, Any]) -> Any:
    """The dataclass's annotations give each field's type. The functions below check what a type cannot say."""
    import pydantic

    try:
        (result,) = _adapter(kind).validate_json(json.dumps([fields]))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"][1:])
        raise ValueError(f"{place.lstrip('.')}: {first['msg'].lower()}") from None
    _CHECKS[kind](result)
    return result


def _require_times(name: str, samples: Sequence[float], count: int | None = None) -> None:
    if not samples or not all(0 < sample < math.inf for sample in samples):
        raise ValueError(f"{name} must be a list of times")
    if count not in (None, len(samples)):
        raise ValueError(f"{name} has {len(samples)} times but must have {count}")


def _require_among(name: str, value: str, known: Collection[str]) -> None:
    if value not in known:
        raise ValueError(f"{name} is {value!r} but must be {' or '.join(known) or 'listed'}")


def _require_plain(name: str, values: dict[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, (list, dict)):
            raise ValueError(f"{name}.{key} must be a number, text, true, false or null")


def _limits(floors: Floors) -> list[float]:
    return [*(n for n in vars(floors).values() if isinstance(n, (int, float))), *floors.tflops.values()]


def _check_bench(bench: Bench) -> None:
    _require_among("cache", bench.cache, ("cold", "warm"))
    if bench.timings and (bench.floors is None or not all(0 < n < math.inf for n in _limits(bench.floors))):
        raise ValueError("floors must hold the GPU's limits, as positive numbers")
    for position, timing in enumerate(bench.timings):
        place = f"timings[{position}]"
        _require_among(f"{place}.impl", timing.impl, [candidate.name for candidate in bench.entrants])
        _require_plain(f"{place}.case", timing.case)
        if min(timing.nbytes, timing.flops) < 0:
            raise ValueError(f"{place} has a negative nbytes or flops")
        if timing.flops:
            _require_among(f"{place}.arithmetic", timing.arithmetic, bench.floors.tflops if bench.floors else ())
        for name in ("cold", "warm", "chain") if bench.chain or timing.chain else ("cold", "warm"):
            _require_times(f"{place}.{name}", getattr(timing, name), len(bench.timings[0].cold))


def _check_sweep(sweep: Sweep) -> None:
    _require_among("cache", sweep.cache, ("cold", "warm"))
    incumbents = [(trial.impl, trial.case) for trial in sweep.trials if trial.is_incumbent]
    for position, trial in enumerate(sweep.trials):
        place = f"trials[{position}]"
        _require_among(f"{place}.impl", trial.impl, sweep.sources)
        _require_among(
            f"{place}.status", trial.status, _TIMED if trial.is_winner or trial.in_table else _TIMED + _UNTIMED
        )
        _require_plain(f"{place}.case", trial.case)
        _require_plain(f"{place}.config", trial.config)
        # A sweep keeps whatever a custom timer returns, such as NaN for a failure or a negative score.
        is_time = (trial.us or 0) > 0 if sweep.timer == "cuda graph" else trial.us not in (None, 0)
        if (trial.status in _TIMED or trial.us is not None) and not is_time:
            raise ValueError(
                f"{place}.us is {json.dumps(trial.us)} but must be a time, since its status is {trial.status!r}"
            )
        if trial.is_winner and (trial.impl, trial.case) not in incumbents:
            raise ValueError(f"{place} is a winner, but no trial of its implementation and case is the incumbent")
        if trial.in_table and label(trial.case) not in sweep.table_cases:
            raise ValueError(f"table_cases lacks the case of {place}")
    if sweep.recorded is not None:
        _check_sweep(sweep.recorded)


def _check_graphs(result: GraphComparison) -> None:
    for position, timing in enumerate(result.timings):
        _require_among(f"timings[{position}].phase", timing.phase, PHASES)
        for name in ("off", "on"):
            _require_times(f"timings[{position}].{name}", getattr(timing, name), len(result.timings[0].off))


def _check_generations(result: GenerationComparison) -> None:
    for position, timing in enumerate(result.timings):
        counts = timing.counts
        if len(counts) < 2 or counts != sorted(counts, reverse=True) or counts[-1] < 1:
            raise ValueError(f"timings[{position}].counts must be two or more numbers of requests, never rising")
        if not timing.waits or len(timing.waits) != len(result.timings[0].waits):
            raise ValueError(f"timings[{position}].waits must have a list for each round")
        for waits in timing.waits:
            _require_times(f"a round of timings[{position}].waits", waits, len(counts))


def _check_profile(profile: Profile) -> None:
    for position, kernel in enumerate(profile.kernels):
        place = f"kernels[{position}]"
        _require_times(f"{place}.us", [kernel.us])
        if kernel.throughput.keys() != set(UNITS) or not all(0 <= n < math.inf for n in kernel.throughput.values()):
            raise ValueError(f"{place}.throughput must have a percentage for each of: {', '.join(UNITS)}")
        for waste, total in (("wasted_sectors", "global_sectors"), ("wasted_wavefronts", "shared_wavefronts")):
            if not 0 <= sum(getattr(line, waste) for line in kernel.lines) <= getattr(kernel, total):
                raise ValueError(f"{place}.{total} is less than its lines' {waste}")


_CHECKS: dict[type, Callable[[Any], None]] = {
    Bench: _check_bench,
    Profile: _check_profile,
    Sweep: _check_sweep,
    GraphComparison: _check_graphs,
    GenerationComparison: _check_generations,
}
