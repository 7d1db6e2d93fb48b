"""Run `tune_moe` on SGLang from cold caches, and compare it with the best of an exhaustive sweep. Needs a GPU.

That sweep is the one that `record_moe_sweep` stored, which should come from the same kind of GPU.
Given a model's name, it does that model alone, with the caches as they are, and prints JSON.
"""

import json
import sys
import tempfile
from pathlib import Path

import workbench as wb
from scripts._measuring import output_of, report, require_gpu
from scripts._sglang_tables import h200_tables_where_missing
from scripts.record_moe_sweep import FIXED, MODELS, SIZES, pair_times
from workbench.checking import TIMEOUT
from workbench.declaring import Config, Impl

# The record's times are rough, so every pair of this many configs of each product is checked and timed again.
_FINALISTS = 8


def fastest_pairs(model: str, tokens: int) -> list[Config]:
    pairs = pair_times(model, tokens).sort_values("us").drop(columns="us")
    up, down = (pairs[["BLOCK_SIZE_M", *(prefix + name for name in FIXED)]] for prefix in ("", "down_"))
    return up.drop_duplicates().head(_FINALISTS).merge(down.drop_duplicates().head(_FINALISTS)).to_dict("records")


def over_exhaustive_best(layer: Impl, model: str, tokens: int, found: Config) -> float:
    # As two implementations, the winner and its fastest rivals are sure to be measured again, taking turns.
    sides = {"found": [found], "rivals": fastest_pairs(model, tokens)}
    impls = [layer.op.impl(layer.function, name=name, configs=configs) for name, configs in sides.items()]
    trials = wb.sweep(*impls, tokens=tokens, fresh=True, thorough=False, timeout=TIMEOUT).trials
    own, best = (min(t.us for t in trials if t.us and t.impl == name and t.config in sides[name]) for name in sides)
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
        ratio = over_exhaustive_best(layer, model, tokens, winners[tokens])
        row[f"Time over the exhaustive best, {tokens} tokens"] = f"{ratio:.3f}"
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
