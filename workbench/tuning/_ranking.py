"""Turn a sweep's records into trials: who won each case, and which configs the table needs."""

import dataclasses
import statistics
from collections.abc import Mapping

import numpy as np

from ..common import SAME, paired_ratio
from ..declaring import Case, label, plain
from ._result import Trial
from ._shortlist import Candidate, identity
from ._store import Record

Identity = tuple[str, str]


class Ranking:
    def __init__(self) -> None:
        self.candidates: dict[Identity, Candidate] = {}
        self.verdicts: dict[tuple[Identity, str], Record] = {}
        self._trials: dict[str, dict[Identity, Trial]] = {}
        self._drifts: dict[str, float] = {}
        self._earlier: dict[str, dict[Identity, list[float]]] = {}  # from finals that a later one replaced
        self._finals: dict[str, dict[Identity, list[float]]] = {}

    def add(self, record: Record) -> None:
        case = label(record.get("case", {}))
        if record["kind"] == "agenda":
            self._finals[case], trials = {}, self._trials.setdefault(case, {})
            seen: set[str] = set()
            for name, config in record["candidates"]:
                self.candidates[identity(name, config)] = name, config
                trial = Trial(name, record["case"], plain(config), "not tried", is_incumbent=name not in seen)
                trials.setdefault(identity(name, config), trial)
                seen.add(name)
        elif record["kind"] == "trial":
            key = identity(record["impl"], record["config"])
            outcome: Record = {
                "us": record.get("us"),
                "cause": record.get("cause", ""),
                "reason": record.get("reason", ""),
            }
            self._trials[case][key] = dataclasses.replace(self._trials[case][key], status=record["status"], **outcome)
        elif record["kind"] == "final":
            self._drifts[case] = record["drift"]
            self._earlier.setdefault(case, {}).update(self._finals[case])
            self._finals[case] = {identity(row["impl"], row["config"]): row["samples"] for row in record["finalists"]}
        else:
            self.verdicts[identity(record["impl"], record["config"]), case] = record

    def so_far(self, case: Case, candidate: Candidate) -> Trial:
        """With its rough time, and whatever other cases say of its config left aside."""
        return self._trials[label(case)][identity(*candidate)]

    def barred(self) -> dict[Identity, tuple[str, str]]:
        """Configs with a fault on any case, and its cause and reason. A table may hand a config to any size."""
        failed = {place: verdict for place, verdict in self.verdicts.items() if verdict["status"] == "rejected"}
        faults = {key: (verdict["cause"], f"at {case}: {verdict['reason']}") for (key, case), verdict in failed.items()}
        for case, trials in self._trials.items():
            for key, trial in trials.items():
                if trial.status == "rejected" and trial.cause != "unsupported":
                    faults.setdefault(key, (trial.cause, f"at {case}: {trial.reason}"))
        return faults

    def has_barred_finalist(self) -> bool:
        barred = self.barred()
        return any(key in barred for finalists in self._finals.values() for key in finalists)

    def trials(self, cases: list[str]) -> list[Trial]:
        barred, chosen = self.barred(), {}
        finals = {case: {k: s for k, s in self._finals[case].items() if k not in barred} for case in cases}
        for name in dict.fromkeys(name for name, _ in self.candidates):
            own = {case: {k: s[: len(s) // 2] for k, s in finals[case].items() if k[0] == name} for case in cases}
            own = {case: samples for case, samples in own.items() if samples}
            winners = {case: self._winner(case, samples) for case, samples in own.items()}
            for case, key in fewest_configs(own, winners).items():
                chosen[case, name] = winners[case], key

        result = []
        for case in cases:
            for key, trial in self._trials[case].items():
                if key in barred and trial.status != "rejected":
                    cause, reason = barred[key]
                    trial = dataclasses.replace(trial, status="rejected", us=None, cause=cause, reason=reason)
                elif samples := finals[case].get(key):
                    us, (winner, tabled) = (statistics.median(samples[len(samples) // 2 :]), chosen[case, key[0]])
                    trial = dataclasses.replace(
                        trial, status="confirmed", us=round(us, 3), is_winner=key == winner, in_table=key == tabled
                    )
                elif trial.us is not None and (samples := self._earlier.get(case, {}).get(key)):
                    trial = dataclasses.replace(trial, us=round(statistics.median(samples), 3))
                elif trial.us is not None:  # onto the final's scale
                    trial = dataclasses.replace(trial, us=round(trial.us * self._drifts.get(case, 1), 3))
                result.append(trial)
        return result

    def _winner(self, case: str, samples: Mapping[Identity, list[float]]) -> Identity:
        fastest = min(samples, key=lambda key: statistics.median(samples[key]))
        for key in samples:
            if (
                self._trials[case][key].is_incumbent
                and paired_ratio(samples[key], samples[fastest]).verdict != "faster"
            ):
                return key
        return fastest


def fewest_configs(
    samples: Mapping[str, Mapping[Identity, list[float]]], winners: Mapping[str, Identity]
) -> dict[str, Identity]:
    """A config for each case, from the smallest set that comes within 2% of the best on every case."""
    if not samples:
        return {}
    from scipy.optimize import Bounds, LinearConstraint, milp

    losses = {}
    for case, finalists in samples.items():
        times = {key: statistics.median(taken) for key, taken in finalists.items()}
        near = {key: us / min(times.values()) - 1 for key, us in times.items() if us <= SAME * min(times.values())}
        losses[case] = near | {winners[case]: -0.01}  # a winner that is an incumbent is kept on a tie
    keys = list(dict.fromkeys(key for near in losses.values() for key in near))
    covers = np.array([[key in near for key in keys] for near in losses.values()], dtype=float)
    # Each config costs about 1. The rest only breaks ties, and over all cases adds up to less than 1.
    costs = [1 + np.mean([near.get(key, SAME - 1) for near in losses.values()]) / len(losses) for key in keys]
    solution = milp(
        costs,
        constraints=LinearConstraint(covers, lb=1),
        integrality=1,
        bounds=Bounds(0, 1),
        options={"mip_rel_gap": 0},
    )
    picked = [key for key, taken in zip(keys, solution.x, strict=True) if taken > 0.5]
    return {case: min((key for key in picked if key in near), key=near.__getitem__) for case, near in losses.items()}
