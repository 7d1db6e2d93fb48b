"""Run `tune_moe` on SGLang from cold caches, and compare it with the best of an exhaustive sweep. Needs a GPU.

A model with no exhaustive sweep (see `record_moe_sweep`) goes without that comparison.
Given a model's name, it does that model alone, with the caches as they are, and prints JSON.
"""

import json
import sys
import tempfile
from pathlib import Path

import workbench as wb
from scripts._measuring import output_of, report, require_gpu
from scripts._sglang_tables import h200_tables_where_missing
from scripts.record_moe_sweep import MODELS, SIZES, pair_times, record_of
from workbench.checking import TIMEOUT
from workbench.declaring import Config, Impl

# The record's times are rough, so this many of its fastest configs are checked and timed again.
_FINALISTS = 12


def over_exhaustive_best(layer: Impl, model: str, tokens: int, found: Config) -> float:
    rivals = pair_times(model, tokens).nsmallest(_FINALISTS, "us").drop(columns="us").to_dict("records")
    finalists = layer.op.impl(layer.function, name="finalists", configs=[found, *rivals])
    trials = wb.sweep(finalists, tokens=tokens, fresh=True, thorough=False, timeout=TIMEOUT).trials
    own, best = (min(t.us for t in trials if t.us and t.config in configs) for configs in ([found], rivals))
    return own / best


def measure(model: str) -> dict[str, str]:
    with h200_tables_where_missing(), tempfile.TemporaryDirectory() as folder:
        tuning = wb.tune_moe("sglang", model, out=folder, **MODELS[model])
    print(tuning.to_markdown(), file=sys.stderr)
    has_table = not any("had no table" in note for note in tuning.notes)
    row = {
        "Layer": tuning.layer,
        "Time": f"{tuning.seconds:.0f} s",
        "Over its table": f"{tuning.speedup('before'):.2f}x" if has_table else "it has none",
        "Worst size": f"{tuning.frame['ratio'].min():.2f}x",
        "Over its defaults": f"{tuning.speedup('defaults'):.2f}x",
    }
    layer = wb.engine_moe("sglang", model, **MODELS[model])
    winners = {trial.case["tokens"]: trial.config for trial in tuning.sweep.best}
    for tokens in SIZES:
        ratio = over_exhaustive_best(layer, model, tokens, winners[tokens]) if record_of(model).exists() else None
        row[f"Time over the exhaustive best, {tokens} tokens"] = "not measured" if ratio is None else f"{ratio:.3f}"
    return row


def from_cold_caches(model: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        return json.loads(output_of("measure_tune_moe", model, caches=Path(folder)).splitlines()[-1])


if __name__ == "__main__":
    require_gpu()
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1])))
    else:
        report([from_cold_caches(model) for model in MODELS])
