"""Time every config that SGLang's own tuning script tries, for two models at two batch sizes. Needs a GPU and SGLang.

Like that script, it gives both products the same config, uses no TMA and checks nothing. It leaves out the configs
whose tiles cannot fit in shared memory or whose sums cannot fit in the registers, and at 8 tokens blocks of over 64.

`measure_tune_moe` compares the local search's winners with the best configs of this record.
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
from workbench.isolation import CompilePool, Worker, WorkerLost
from workbench.timing import GraphTimer
from workbench.tuning import SweepTimer

MODELS: dict[str, dict[str, Any]] = {"qwen3-30b-a3b": {}, "deepseek-v3": {"tp": 8}}
SIZES = (8, 2048)
PARAMETERS = ["BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"]
_GRAPHS_AT_ONCE = 16
_LARGE_BATCH = 1024  # from this size on, one call is long enough to time


def record_of(model: str) -> Path:
    return ROOT / "tests" / "workbench" / "engines" / f"exhaustive_{model}.csv"


def for_both_products(values: Config) -> Config:
    config = values | {"USE_TMA": False}
    return config | {f"down_{name}": value for name, value in config.items() if name != "BLOCK_SIZE_M"}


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
        times = {index: round(min(sample(), sample()), 1) for index, sample in samplers.items()}
        return list(map(times.get, range(len(configs))))


def _times_of(worker: Worker, name: str, case: Case, configs: list[Config]) -> list[float | None]:
    """A config that takes the worker down gets no time, and the others are timed without it."""
    try:
        return worker.call("quick_times", name, case, configs, timeout=TIMEOUT)
    except WorkerLost:
        return [None] if len(configs) == 1 else [_times_of(worker, name, case, [config])[0] for config in configs]


def times_at(layer: Impl, tokens: int) -> pd.Series:
    assert layer.where is not None
    listed = wb.grid(**{name: layer.space[name] for name in PARAMETERS})
    listed = [values for values in listed if layer.where(tokens=tokens, **for_both_products(values))]
    case, configs, times = layer.op.cases[0] | {"tokens": tokens}, list(map(for_both_products, listed)), []
    with Worker(QuickTimer([layer], layer.op.cache, None, chain=False)) as worker:
        with CompilePool([layer], worker.call("machine").arch) as pool:
            compile_ahead(worker, pool, [(case, [(layer.name, config) for config in configs])], False)
        for start in range(0, len(configs), _GRAPHS_AT_ONCE):
            times += _times_of(worker, layer.name, case, configs[start : start + _GRAPHS_AT_ONCE])
    return pd.Series(times, pd.MultiIndex.from_frame(pd.DataFrame(listed)), float)


def record(model: str) -> None:
    """The file has a row for each config, and a column of microseconds for each batch size."""
    layer, times = wb.engine_moe("sglang", model, **MODELS[model]), {}
    for tokens in SIZES:
        times[tokens] = times_at(layer, tokens)
        pd.DataFrame(times).to_csv(record_of(model))
        print(f"{model}: timed {times[tokens].count()} configs at {tokens} tokens", flush=True)


if __name__ == "__main__":
    require_gpu()
    for name in sys.argv[1:] or MODELS:
        record(name)
