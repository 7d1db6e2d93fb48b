"""The parameters of the engines' kernel, and how a sweep's config maps to the entries of their tables.

A layer has two matrix products, up and down. The second's parameters are those of the first with `down_` before them.
Both share BLOCK_SIZE_M, since the engine sorts the tokens into blocks once.
"""

from typing import Any

from ..declaring import Config
from ._engines import Engine
from ._layer import SCALE_BLOCK, Layer

_PREFIXES = {"up": "", "down": "down_"}
# What a launch gets if its config does not say.
_TRITON_DEFAULTS = {"num_warps": 4, "num_stages": 3}
_PER_PRODUCT = ("BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages", "USE_TMA")
_MAX_SUMS_PER_THREAD = 256  # a thread has only 255 registers


def space_of(engine: Engine, layer: Layer, has_tma: bool) -> dict[str, list[Any]]:
    """The values of the engines' own tuning scripts, but for each product separately where the engine allows that."""
    can_choose_tma = has_tma and (layer.is_fp8 or not engine.uses_tma)
    values: dict[str, list[Any]] = {
        "BLOCK_SIZE_N": [32, 64, 128, 256],
        # A step along K takes one scale, so it must not span two blocks.
        "BLOCK_SIZE_K": [size for size in (64, 128, 256) if not layer.is_fp8 or size <= SCALE_BLOCK],
        "GROUP_SIZE_M": [1, 16, 32, 64],
        "num_warps": [4, 8],
        "num_stages": [2, 3, 4, 5],
        "USE_TMA": [False, True] if can_choose_tma else [engine.uses_tma],
    }
    own = {_PREFIXES[product] + name: values[name] for product in engine.products for name in _PER_PRODUCT}
    return {"BLOCK_SIZE_M": [16, 32, 64, 128, 256]} | own


def large_tiles(engine: Engine, layer: Layer) -> Config:
    """A start for large batches. A search that began from small tiles would need many steps to get there."""
    rows, depth, warps = (64, 128, 4) if layer.is_fp8 else (128, 64, 8)
    config = {"BLOCK_SIZE_M": rows, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": depth, "GROUP_SIZE_M": 16, "num_warps": warps}
    return flattened(engine, dict.fromkeys(engine.products, config))


def is_worth_trying(
    engine: Engine, layer: Layer, shared_bytes: int, has_tma: bool, /, *, tokens: int, **config: Any
) -> bool:
    """Leave out, before it is compiled, a config whose tiles cannot fit in shared memory or in the registers."""
    for tiles in by_product(engine, config).values():
        rows, columns = tiles["BLOCK_SIZE_M"], tiles["BLOCK_SIZE_N"]
        # Triton keeps at least this many steps' tiles in shared memory. Hopper's wgmma needs one more.
        steps = tiles["num_stages"] - (0 if has_tma and rows >= 64 else 1)
        staged = steps * (rows + columns) * tiles["BLOCK_SIZE_K"] * (1 if layer.is_fp8 else 2)
        if staged > shared_bytes or rows * columns >= _MAX_SUMS_PER_THREAD * 32 * tiles["num_warps"]:
            return False
    # No expert gets more rows than there are tokens. 64 rows can still pay, as the least that wgmma takes.
    return config["BLOCK_SIZE_M"] <= max(64, 2 * tokens)


def flattened(engine: Engine, configs: dict[str, Config]) -> Config:
    flat = {"BLOCK_SIZE_M": configs["up"]["BLOCK_SIZE_M"]}
    for product, config in configs.items():
        complete = _TRITON_DEFAULTS | {"USE_TMA": engine.uses_tma} | config
        flat |= {_PREFIXES[product] + name: complete[name] for name in _PER_PRODUCT}
    return flat


def by_product(engine: Engine, flat: Config) -> dict[str, Config]:
    configs = {}
    for product in engine.products:
        own = {name: flat[_PREFIXES[product] + name] for name in _PER_PRODUCT}
        config = {"BLOCK_SIZE_M": flat["BLOCK_SIZE_M"]} | own
        configs[product] = {k: v for k, v in config.items() if (k, v) != ("USE_TMA", engine.uses_tma)}
    return configs
