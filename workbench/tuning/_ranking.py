"""Rank a sweep's records: which config won each case, and which configs the table needs."""

import statistics
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..common import TIE_RATIO, paired_ratio
from ..declaring import Case, label, plain
from ._result import Trial
from ._shortlist import Candidate, ConfigKey, config_key, remeasured_samples
from ._store import Record


class Ranking:
    def __init__(self) -> None:
        self.candidates: dict[ConfigKey, Candidate] = {}
        self.verdicts: dict[tuple[ConfigKey, str], Record] = {}
        self._trials: dict[str, dict[ConfigKey, Trial]] = {}
        self._drifts: dict[str, float] = {}
        self._earlier: dict[str, dict[ConfigKey, list[float]]] = {}  # from re-measurements that were superseded
        self._remeasured: dict[str, dict[ConfigKey, list[float]]] = {}

    def add(self, record: Record) -> None:
        case = label(record.get("case", {}))
        if record["kind"] == "plan":
            self._remeasured[case], trials = {}, self._trials.setdefault(case, {})
            seen = {name for name, _ in trials}
            for name, config in record["candidates"]:
                self.candidates[config_key(name, config)] = name, config
                trial = Trial(name, record["case"], plain(config), "not tried", is_incumbent=name not in seen)
                trials.setdefault(config_key(name, config), trial)
                seen.add(name)
        elif record["kind"] == "trial":
            key = config_key(record["impl"], record["config"])
            outcome = {name: record.get(name, "") for name in ("status", "cause", "reason")}
            self._trials[case][key] = replace(self._trials[case][key], us=record.get("us"), **outcome)
        elif record["kind"] == "final":  # a re-measurement
            self._drifts[case] = record["drift"]
            self._earlier.setdefault(case, {}).update(self._remeasured[case])
            self._remeasured[case] = remeasured_samples(record)
        else:
            self.verdicts[config_key(record["impl"], record["config"]), case] = record

    def current_trial(self, case: Case, candidate: Candidate) -> Trial:
        """The trial with its rough time, ignoring any fault of its config on other cases."""
        return self._trials[label(case)][config_key(*candidate)]

    def faulty(self) -> dict[ConfigKey, tuple[str, str]]:
        """The cause and reason for each config that fails on any case. A table may use a config at any size."""
        failed = {place: verdict for place, verdict in self.verdicts.items() if verdict["status"] == "rejected"}
        faults = {key: (verdict["cause"], f"at {case}: {verdict['reason']}") for (key, case), verdict in failed.items()}
        for case, trials in self._trials.items():
            for key, trial in trials.items():
                if trial.status == "rejected" and trial.cause != "unsupported":
                    faults.setdefault(key, (trial.cause, f"at {case}: {trial.reason}"))
        return faults

    def has_faulty_shortlisted(self) -> bool:
        faulty = self.faulty()
        return any(key in faulty for shortlist in self._remeasured.values() for key in shortlist)

    def trials(self, cases: list[str]) -> list[Trial]:
        faulty, chosen = self.faulty(), {}
        remeasured = {case: {k: s for k, s in self._remeasured[case].items() if k not in faulty} for case in cases}
        # The first half of the samples chooses the winners, and the second half gives the reported times.
        for name in dict.fromkeys(name for name, _ in self.candidates):
            own = {case: {k: s[: len(s) // 2] for k, s in remeasured[case].items() if k[0] == name} for case in cases}
            own = {case: samples for case, samples in own.items() if samples}
            winners = {case: self._winner(case, samples) for case, samples in own.items()}
            for case, key in fewest_configs(own, winners).items():
                chosen[case, name] = winners[case], key

        result = []
        for case in cases:
            for key, trial in self._trials[case].items():
                if key in faulty and trial.status != "rejected":
                    cause, reason = faulty[key]
                    trial = replace(trial, status="rejected", us=None, cause=cause, reason=reason)
                elif samples := remeasured[case].get(key):
                    us = round(statistics.median(samples[len(samples) // 2 :]), 3)
                    is_winner, in_table = (key == choice for choice in chosen[case, trial.impl])
                    trial = replace(trial, status="confirmed", us=us, is_winner=is_winner, in_table=in_table)
                elif trial.us is not None and (samples := self._earlier.get(case, {}).get(key)):
                    trial = replace(trial, us=round(statistics.median(samples), 3))
                elif trial.us is not None:  # convert to the scale of the re-measurement
                    trial = replace(trial, us=round(trial.us * self._drifts.get(case, 1), 3))
                result.append(trial)
        return result

    def _winner(self, case: str, samples: Mapping[ConfigKey, list[float]]) -> ConfigKey:
        fastest = min(samples, key=lambda key: statistics.median(samples[key]))
        incumbents = [key for key in samples if self._trials[case][key].is_incumbent]
        unbeaten = [key for key in incumbents if paired_ratio(samples[key], samples[fastest]).verdict != "faster"]
        return unbeaten[0] if unbeaten else fastest


def fewest_configs(
    samples: Mapping[str, Mapping[ConfigKey, list[float]]], winners: Mapping[str, ConfigKey]
) -> dict[str, ConfigKey]:
    """Choose a config for each case, from the smallest set that comes within 2% of the best on every case."""
    if not samples:
        return {}
    from scipy.optimize import Bounds, LinearConstraint, milp

    losses = {}
    for case, shortlist in samples.items():
        times = {key: statistics.median(taken) for key, taken in shortlist.items()}
        near = {key: us / min(times.values()) - 1 for key, us in times.items() if us <= TIE_RATIO * min(times.values())}
        losses[case] = near | {winners[case]: -0.01}  # a winner that is an incumbent is kept on a tie
    keys = list(dict.fromkeys(key for near in losses.values() for key in near))
    covers = np.array([[key in near for key in keys] for near in losses.values()], dtype=float)
    # Each config costs about 1. The rest only breaks ties, and over all cases adds up to less than 1.
    costs = [1 + np.mean([near.get(key, TIE_RATIO - 1) for near in losses.values()]) / len(losses) for key in keys]
    covered = LinearConstraint(covers, lb=1)
    solution = milp(costs, constraints=covered, integrality=1, bounds=Bounds(0, 1), options={"mip_rel_gap": 0})
    picked = [key for key, taken in zip(keys, solution.x, strict=True) if taken > 0.5]
    return {case: min((key for key in picked if key in near), key=near.__getitem__) for case, near in losses.items()}
