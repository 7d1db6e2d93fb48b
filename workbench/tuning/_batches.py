"""The batches of configs that a search tries on one case. A batch is compiled in parallel, and then timed."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping

from ..declaring import Case, Config, distinct, label, plain
from ._local_search import LocalSearch, gap
from ._shortlist import Candidate, ConfigKey, config_key
from ._space import Space
from ._store import Record

# A local search starts from this many of the fastest configs, at each of this many of the nearest cases.
_STARTS, _NEAREST_CASES = 2, 3


def exhaustive_batches(spaces: Mapping[str, Space]) -> Iterator[list[Candidate]]:
    yield _alternating({name: space.every_config() for name, space in spaces.items()})


def local_batches(
    spaces: Mapping[str, Space],
    case: Case,
    records: list[Record],
    is_stored: Callable[[Candidate], bool],
    times: Mapping[ConfigKey, float | None],
) -> Iterator[list[Candidate]]:
    """The first batch has the incumbent, the case's stored trials, the nearest cases' winners and the defaults.

    The caller puts each batch's results into `times`. If one is missing, the budget has run out and the batches end.
    """
    searches, configs = {name: LocalSearch(space) for name, space in spaces.items()}, {}
    trials = [record for record in records if record["kind"] == "trial" and record["case"] == plain(case)]
    for name, search in searches.items():
        tried = filter(None, (search.nearest(trial["config"]) for trial in trials if trial["impl"] == name))
        starts = filter(None, map(search.nearest, [*_winners_near(case, name, records), spaces[name].defaults]))
        configs[name] = distinct([spaces[name].incumbent, *(c for c in tried if is_stored((name, c))), *starts])
    while batch := _alternating(configs):
        yield batch
        for name, config in batch:
            if (key := config_key(name, config)) not in times:
                return
            searches[name].add(config, times[key])
        configs = {name: search.next_batch() for name, search in searches.items()}


def _winners_near(case: Case, name: str, records: Iterable[Record]) -> Iterator[Config]:
    """These are only hints, so they may come from another GPU or an earlier version of the kernel."""
    finals = (record for record in records if record["kind"] == "final")
    latest = {label(final["case"]): final for final in finals if any(r["impl"] == name for r in final["finalists"])}

    def distance(final: Record) -> float:
        return sum(gap(value, final["case"].get(parameter)) for parameter, value in plain(case).items())

    for final in sorted(latest.values(), key=distance)[:_NEAREST_CASES]:
        rows = [row for row in final["finalists"] if row["impl"] == name]
        yield from (row["config"] for row in sorted(rows, key=lambda row: statistics.median(row["samples"]))[:_STARTS])


def _alternating(configs: Mapping[str, list[Config]]) -> list[Candidate]:
    """The implementations take turns, so that they share the budget."""
    rows = itertools.zip_longest(*([(name, config) for config in listed] for name, listed in configs.items()))
    return [candidate for row in rows for candidate in row if candidate is not None]
