"""The local search of `tune_moe`, replayed on exhaustive sweeps of SGLang's kernel that were recorded on an H200."""

import functools
import types

import pytest

from scripts.record_moe_sweep import MODELS, PARAMETERS, SIZES, pair_times, paired
from tests.workbench.tuning.fakes import replayed
from workbench.engines._configs import is_worth_trying, large_tiles, space_of
from workbench.engines._engines import ENGINES
from workbench.engines._layer import layer_of

SGLANG = ENGINES["sglang"]
SHARED_BYTES = 227 * 1024
# What SGLang 0.5.23 uses for the up and the down product, with its shipped tables.
SHIPPED = {
    ("qwen3-30b-a3b", 8): [(16, 64, 128, 1, 4, 3, False)] * 2,
    ("qwen3-30b-a3b", 2048): [(128, 256, 64, 1, 8, 4, False)] * 2,
    ("deepseek-v3", 8): [(16, 64, 128, 1, 4, 5, False), (16, 128, 128, 1, 4, 2, True)],
    ("deepseek-v3", 2048): [(64, 128, 128, 1, 4, 4, False), (64, 128, 128, 64, 4, 3, True)],
}
SMALL_TILES = [(16, 32, 64, 1, 4, 3, False)] * 2


@pytest.mark.parametrize("tokens", SIZES)
@pytest.mark.parametrize("model", MODELS)
def test_it_comes_within_3_percent_of_the_best_pair(model, tokens):
    layer = layer_of("sglang", model, MODELS[model].get("tp", 1), 1, None, None)
    impl = types.SimpleNamespace(
        space=space_of(SGLANG, layer, has_tma=True),
        where=functools.partial(is_worth_trying, SGLANG, layer, SHARED_BYTES, True),
        defaults=large_tiles(SGLANG, layer),
        configs=[],
    )
    recorded = pair_times(model, tokens).set_index(list(impl.space))["us"].sort_index()
    close = 1.03 * recorded.min()
    assert (recorded < close).mean() < 0.01

    def time_of(config):
        return recorded.get(tuple(config[name] for name in impl.space))

    # Two starting configs and one batch are all that a large size may get. A poor start takes longer.
    for start, trials in ((SHIPPED[model, tokens], 18), (SMALL_TILES, 85)):
        incumbent = paired(*(dict(zip(PARAMETERS, values, strict=True)) for values in start))
        times = list(replayed(impl, time_of, incumbent, tokens=tokens).values())
        assert min(filter(None, times[:trials])) < close
