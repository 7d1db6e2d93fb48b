"""`wb.engine_moe`: an engine's MoE layer as an implementation that every command takes."""

import dataclasses
import functools
import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import serving_kernels as sk
from serving_kernels.runtime import NoGpuError
from serving_kernels.tooling import arguments as argument

from ..builtin_ops import BuiltinOps, compare_layers
from ..declaring import Impl, Inputs, grid, op
from ._configs import by_product, is_worth_trying, large_tiles, space_of
from ._engines import ENGINES, Engine, Tables
from ._layer import Layer, layer_of
from ._routing import batch_ids, recorded_ids
from ._tables import SIZES, Installed, find_installed, require_package


def engine_moe(
    engine: str,
    model: Any,
    *,
    tp: int = 1,
    ep: int = 1,
    dtype: str | None = None,
    routing: Any = None,
    fused_shared: bool | None = None,
) -> Impl:
    """Return one rank's MoE layer in the installed engine, for `check`, `bench`, `sweep` or `tuner`. It needs a GPU.

    Its incumbent is the config that the engine uses today, and the tuner exports its winners as the engine's tables.

    engine: "sglang" or "vllm".
    model: a preset's name, the path of a config.json or its folder, or a config as a dict.
    tp, ep: the engine's tensor and expert parallel sizes.
    dtype: "bf16", or "fp8" with a scale for each block of 128 x 128. By default, that of the model's checkpoint.
    routing: recorded calls or their file, or a tensor, with expert ids of shape [tokens, top_k]. By default tokens
        choose their experts at random.
    fused_shared: whether SGLang runs the shared expert as one more routed expert, which changes the table's name. By
        default it is taken to do so for the models that are built like DeepSeek-V3.
    """
    argument.one_of("engine", engine, tuple(ENGINES))
    layer = layer_of(engine, model, tp, ep, dtype, fused_shared)
    recorded = [] if routing is None else recorded_ids(routing, layer)
    require_package(ENGINES[engine])
    _require_gpu()
    return _declared(engine, find_installed(ENGINES[engine], layer), recorded)


def _require_gpu() -> None:
    if not torch.cuda.is_available():
        raise NoGpuError("an engine's MoE layer needs a GPU, of the kind that will serve the model")


def _declared(name: str, installed: Installed, recorded: list[Tensor]) -> Impl:
    engine, layer, ours = installed.engine, installed.layer, BuiltinOps()["fused_experts"]
    declare = op(
        name=f"{name}_moe_" + str(layer).replace("=", "").replace(", ", "_"),
        inputs=functools.partial(_inputs, engine, layer, recorded, ours.inputs),
        cases=grid(tokens=list(SIZES), routing="recorded" if recorded else "even"),
        checks=[{"tokens": 3}, {"tokens": 131, "routing": "same experts"}],
        nbytes=functools.partial(ours.nbytes, shared=None) if ours.nbytes else None,
        flops=ours.flops,
        contiguous=True,
        compare=functools.partial(compare_layers, layer.is_fp8),
    )
    declared = declare(functools.partial(_reference, ours.reference))
    declared.impls.clear()  # the reference waits for the GPU, so torch cannot be timed as a peer
    launcher = functools.partial(_with_config, engine, layer, installed.source, **large_tiles(engine, layer))
    # A sweep reads a launcher's parameters from its signature, so each one is named there in place of **config.
    own = list(inspect.signature(launcher).parameters.values())[:-1]
    swept = [inspect.Parameter(k, inspect.Parameter.KEYWORD_ONLY, default=v) for k, v in launcher.keywords.items()]
    launcher.__signature__ = inspect.Signature([*own, *swept])  # type: ignore[attr-defined]
    where = functools.partial(is_worth_trying, engine, layer, installed.shared_bytes, installed.has_tma)
    impl = declared.impl(launcher, name=name, where=where, **space_of(engine, layer, installed.has_tma))
    declared.impls[name] = impl = dataclasses.replace(impl, _tables=installed)
    return impl


def _inputs(
    engine: Engine, layer: Layer, recorded: list[Tensor], our_inputs: Any, /, tokens: int, routing: str = "even"
) -> Inputs:
    sizes = {"experts": layer.experts, "hidden": layer.hidden, "intermediate": layer.intermediate}
    ours = our_inputs(tokens, format="fp8" if layer.is_fp8 else "16-bit", top_k=1, **sizes)
    ids = engine.adapted_ids(layer, batch_ids(layer, tokens, routing, recorded))
    return {"hidden": ours["hidden"], "experts": ours["experts"], "weights": torch.rand(ids.shape), "ids": ids}


def _reference(ours: Any, /, hidden: Tensor, experts: sk.Experts, weights: Tensor, ids: Tensor) -> Tensor:
    ours(hidden, experts, weights, ids, None, out := torch.empty_like(hidden))
    return out


def _with_config(
    engine: Engine,
    layer: Layer,
    _source: str,
    /,
    hidden: Tensor,
    experts: sk.Experts,
    weights: Tensor,
    ids: Tensor,
    **config: Any,
) -> Tensor:
    """The hash of the engine's source is passed only so that a sweep store's keys cover it."""
    tables = {product: {0: entry} for product, entry in by_product(engine, config).items()}
    return run_layer(engine, layer, tables, hidden, experts, weights, ids)


def run_layer(
    engine: Engine,
    layer: Layer,
    tables: Tables | Path,
    /,
    hidden: Tensor,
    experts: sk.Experts,
    weights: Tensor,
    ids: Tensor,
) -> Tensor:
    """Run the engine's layer with these tables, or with those that its loader finds in this folder."""
    if hidden.is_meta:  # before the import, which would start the engine's own builds in every compiling process
        raise NoGpuError(f"{engine.title}'s layer runs CUDA kernels too, so it cannot be compiled without running")
    with engine.reading(tables) if isinstance(tables, Path) else engine.using(tables):
        return engine.run(layer, hidden, experts, weights, ids)
