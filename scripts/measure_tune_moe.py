"""Run `tune_moe` on SGLang from cold caches, and compare it with an exhaustive sweep at two sizes. Needs a GPU.

With arguments it does one part, and prints JSON: `tune MODEL`, or `exhaustive MODEL TOKENS [FILE]`, which follows it
and can save its sweep. A part that is interrupted resumes from the sweep store.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import workbench as wb
from scripts._measuring import output_of, report, require_gpu

MODELS: dict[str, dict[str, Any]] = {"qwen3-30b-a3b": {}, "deepseek-v3": {"tp": 8}}
COMPARED_SIZES = (8, 2048)


def tune(model: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        tuning = wb.tune_moe("sglang", model, out=folder, **MODELS[model])
    print(tuning.to_markdown(), file=sys.stderr)
    gains = {f"Over {baseline}": f"{tuning.speedup(baseline):.2f}x" for baseline in ("before", "defaults")}
    before = {"Before is": "its defaults" if any("had no table" in note for note in tuning.notes) else "its table"}
    worst = f"{tuning.frame['ratio'].min():.2f}x"
    return {"Layer": tuning.layer, "Time": f"{tuning.seconds:.0f} s", **gains, "Worst size": worst} | before


def exhaustive(model: str, tokens: str, file: str | None = None) -> dict[str, str]:
    """Try what SGLang's own script does: every config, the same for both products, without TMA."""
    layer = wb.engine_moe("sglang", model, **MODELS[model])
    # With no time to search, this only finds the best config in the store.
    local = wb.sweep(layer, search="local", tokens=int(tokens), budget=1e-3, timeout=300).best[0].config
    tied: dict[str, Any] = {name: [None] for name in layer.space if name.startswith("down_")}
    sweep = wb.sweep(layer, tokens=int(tokens), USE_TMA=False, timeout=300, **tied)
    if file:
        sweep.save(file)
    both = layer.op.impl(layer.function, name="both", configs=[local, sweep.best[0].config])
    trials = wb.sweep(both, tokens=int(tokens), fresh=True, timeout=300).trials
    found, best = (next(t.us for t in trials if t.config == config) for config in (local, sweep.best[0].config))
    assert found is not None
    assert best is not None
    return {f"Time over the best in SGLang's script's space, {tokens} tokens": f"{found / best:.3f}"}


def row(model: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        parts = [("tune", model), *(("exhaustive", model, str(tokens)) for tokens in COMPARED_SIZES)]
        printed = [output_of("measure_tune_moe", *part, caches=Path(folder)) for part in parts]
    return {name: value for text in printed for name, value in json.loads(text.splitlines()[-1]).items()}


if __name__ == "__main__":
    require_gpu()
    if sys.argv[1:]:
        print(json.dumps(tune(sys.argv[2]) if sys.argv[1] == "tune" else exhaustive(*sys.argv[2:])))
    else:
        report([row(model) for model in MODELS])
