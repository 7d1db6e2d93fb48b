"""Time every config of each of SGLang's two products, for two models at two batch sizes. Needs a GPU and SGLang.

The space is the one that `tune-moe` searches. It has about a million pairs of configs, but the two products run one
after the other, so their times add up. Each config is therefore timed once, in the whole layer, while the other product
keeps a fixed config. Results are not checked.

`measure_tune_moe` compares the local search's winners with the best pairs of this record.
"""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import workbench as wb
from scripts._measuring import require_gpu
from scripts._paths import ROOT
from workbench.checking import TIMEOUT, compile_ahead
from workbench.declaring import Case, Config, Impl
from workbench.engines import ENGINES, flattened
from workbench.isolation import CompilePool, Worker, WorkerLost
from workbench.timing import GraphTimer
from workbench.tuning import SweepTimer

MODELS: dict[str, dict[str, Any]] = {"qwen3-30b-a3b": {}, "deepseek-v3": {"tp": 8}}
SIZES = (8, 2048)
# The other product's config. It can launch with every BLOCK_SIZE_M, which the two products share.
FIXED = {"BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1, "num_warps": 8, "num_stages": 3, "USE_TMA": True}
PARAMETERS = ["BLOCK_SIZE_M", *FIXED]
_GRAPHS_AT_ONCE = 16
_LARGE_BATCH = 1024  # from this size on, one call is long enough to time


def record_of(model: str) -> Path:
    return ROOT / "tests" / "workbench" / "engines" / f"exhaustive_{model}.csv"


def paired(up: Config, down: Config) -> Config:
    return flattened(ENGINES["sglang"], {"up": up, "down": down})


def _layer_config(row: Config) -> Config:
    return paired(row, FIXED) if row["product"] == "up" else paired(row | FIXED, row)


def _rows(layer: Impl, tokens: int) -> list[Config]:
    assert layer.where is not None
    rows = wb.grid(product=["up", "down"], **{name: layer.space[name] for name in PARAMETERS})
    return [row for row in rows if layer.where(tokens=tokens, **_layer_config(row))]


class QuickTimer(SweepTimer):
    def graph_timer(self, case: Case, cache: str, also_restored: Sequence[str] = ()) -> GraphTimer:
        timer = super().graph_timer(case, cache, also_restored)
        if case["tokens"] >= _LARGE_BATCH:
            timer.calls = 1
        return timer

    def quick_times(self, name: str, case: Case, configs: list[Config]) -> list[float | None]:
        """None for a config that does not compile or launch."""
        samplers = {}
        for index, config in enumerate(configs):
            with contextlib.suppress(Exception):
                samplers[index] = self._sampler(name, case, config)
        times = {index: round(min(sample() for _ in range(3)), 1) for index, sample in samplers.items()}
        return list(map(times.get, range(len(configs))))


def _times_of(worker: Worker, name: str, case: Case, configs: list[Config]) -> list[float | None]:
    """A config that takes the worker down gets no time, and the others are timed without it."""
    try:
        return worker.call("quick_times", name, case, configs, timeout=TIMEOUT)
    except WorkerLost:
        return [None] if len(configs) == 1 else [_times_of(worker, name, case, [config])[0] for config in configs]


def times_at(layer: Impl, tokens: int) -> pd.Series:
    rows = _rows(layer, tokens)
    case, configs, times = layer.op.cases[0] | {"tokens": tokens}, list(map(_layer_config, rows)), []
    with Worker(QuickTimer([layer], layer.op.cache, None, chain=False)) as worker:
        with CompilePool([layer], worker.call("machine").arch) as pool:
            compile_ahead(worker, pool, [(case, [(layer.name, config) for config in configs])], False)
        for start in range(0, len(configs), _GRAPHS_AT_ONCE):
            times += _times_of(worker, layer.name, case, configs[start : start + _GRAPHS_AT_ONCE])
    return pd.Series(times, pd.MultiIndex.from_frame(pd.DataFrame(rows)), float)


def record(model: str) -> None:
    """The file has a row for each config of each product, and a column of microseconds for each batch size."""
    layer, times = wb.engine_moe("sglang", model, **MODELS[model]), {}
    for tokens in SIZES:
        times[tokens] = times_at(layer, tokens)
        pd.DataFrame(times).to_csv(record_of(model))
        print(f"{model}: timed {times[tokens].count()} configs at {tokens} tokens", flush=True)


def pair_times(model: str, tokens: int) -> pd.DataFrame:
    """A row for each pair of configs in the record, with the sum that estimates the layer's time as `us`."""
    rows = pd.read_csv(record_of(model)).rename(columns={str(tokens): "us"}).dropna(subset="us")
    up, down = (rows.loc[rows["product"] == product, [*PARAMETERS, "us"]] for product in ("up", "down"))
    both_fixed = down.merge(pd.DataFrame([FIXED])).set_index("BLOCK_SIZE_M")["us"]
    down = down.assign(us=down["us"] - down["BLOCK_SIZE_M"].map(both_fixed))
    pairs = up.merge(down.set_index("BLOCK_SIZE_M").add_prefix("down_"), on="BLOCK_SIZE_M")
    return pairs.assign(us=pairs["us"] + pairs["down_us"]).drop(columns="down_us")


if __name__ == "__main__":
    require_gpu()
    for name in sys.argv[1:] or MODELS:
        record(name)
