"""All that depends on the engines' own code: how each finds its tables, chooses a config and runs the layer.

An engine is imported only in a worker process. Its code runs unchanged, except that the function with which it reads a
table is replaced for the length of a call.
"""

import abc
import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar
from unittest import mock

import torch
from torch import Tensor

import serving_kernels as sk

from ..declaring import Config
from ._layer import Layer

# For the "up" product, and for the "down" one if it has a table of its own: a config by number of tokens.
Tables = dict[str, dict[int, Config]]


class Engine(abc.ABC):
    title: ClassVar[str]
    tested_version: ClassVar[str]
    variable: ClassVar[str]  # names the folder of tables
    hides_shipped_tables: ClassVar[bool]  # while that variable is set
    products: ClassVar[tuple[str, ...]]
    uses_tma: ClassVar[bool]  # if a config does not say
    # The modules that run the layer, read the tables and hold the kernel.
    modules: ClassVar[tuple[str, str, str]]

    @property
    def layer_module(self) -> ModuleType:
        return importlib.import_module(self.modules[0])

    @property
    def loader(self) -> ModuleType:
        return importlib.import_module(self.modules[1])

    @abc.abstractmethod
    def paths(self, layer: Layer) -> dict[str, Path]:
        """Each product's table, relative to the folder that `variable` names."""

    @abc.abstractmethod
    def configs(self, layer: Layer, tokens: int) -> dict[str, Config]:
        """What the engine chooses for each product."""

    @abc.abstractmethod
    def run(self, layer: Layer, hidden: Tensor, experts: sk.Experts, weights: Tensor, ids: Tensor) -> Tensor:
        """Run the whole layer: sort, both products, activation and sum."""

    def adapted_ids(self, layer: Layer, ids: Tensor) -> Tensor:
        """The ids as the engine's layer gets them on the first rank."""
        return ids

    def read(self, layer: Layer, folder: Path | None = None) -> Tables:
        """The tables that the engine's loader finds, by default with the environment as it is."""
        key = layer.experts, layer.intermediate, _dtype_name(layer), *(layer.block_shape or (0, 0))
        with self.reading(folder):
            found = {p: self.loader.get_moe_configs(*key, **_down(p)) for p in self.products}
        return {product: table for product, table in found.items() if table}

    def read_present(self, layer: Layer) -> Tables:
        """The user's own tables, or else the shipped ones, even if a folder of other layers' tables hides those."""
        with contextlib.suppress(FileNotFoundError):  # SGLang lists the folder, which may not exist yet
            if tables := self.read(layer):
                return tables
        with mock.patch.dict(os.environ):
            os.environ.pop(self.variable, None)
            return self.read(layer)

    @contextlib.contextmanager
    def reading(self, folder: Path | None) -> Iterator[None]:
        """Have the engine's loader read its files again, from this folder if one is given."""
        afresh = functools.cache(self.loader.get_moe_configs.__wrapped__)
        variables = {} if folder is None else {self.variable: str(folder)}
        # Its warnings that no table was found would repeat on every call, and read as if the tuning had failed.
        replaced = mock.patch.multiple(self.loader, get_moe_configs=afresh, logger=mock.DEFAULT)
        with mock.patch.dict(os.environ, variables), replaced:
            yield

    def using(self, tables: Tables) -> contextlib.AbstractContextManager[Any]:
        """Have the engine choose from these tables. Where there is none it uses its defaults."""

        def get_moe_configs(*_: Any, down_moe: bool = False, **__: Any) -> dict[int, Config] | None:
            return tables.get("down" if down_moe else "up")

        return mock.patch.object(self.loader, "get_moe_configs", get_moe_configs)


def _down(product: str) -> dict[str, bool]:
    return {"down_moe": True} if product == "down" else {}


def _dtype_name(layer: Layer) -> str | None:
    return "fp8_w8a8" if layer.is_fp8 else None


def _scales(layer: Layer, experts: sk.Experts) -> dict[str, Any]:
    scales = {"w1_scale": experts.gate_up_scale, "w2_scale": experts.down_scale}
    return {"use_fp8_w8a8": layer.is_fp8, "block_shape": layer.block_shape, **scales}


class SGLang(Engine):
    title, tested_version, variable = "SGLang", "0.5.23", "SGLANG_MOE_CONFIG_DIR"
    hides_shipped_tables, products, uses_tma = True, ("up", "down"), False
    modules = (
        "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe",
        "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config",
        "sglang.kernels.ops.moe.fused_moe_triton_kernels",
    )

    @property
    def loader(self) -> ModuleType:
        """The loader and the layer read the server's settings, so a process with no server gets the default ones."""
        context = importlib.import_module("sglang.srt.runtime_context")
        try:
            context.get_exec()
        except ValueError:
            context.get_context().override_server_args().install()
            context.get_parallel().override_permanently(tp_group=None)
        return super().loader

    def paths(self, layer: Layer) -> dict[str, Path]:
        import triton

        folder = Path("configs", f"triton_{triton.__version__.replace('.', '_')}")
        key = layer.experts, layer.intermediate, _dtype_name(layer), layer.block_shape
        return {p: folder / self.loader.get_config_file_name(*key, **_down(p)) for p in self.products}

    def configs(self, layer: Layer, tokens: int) -> dict[str, Config]:
        key = *layer.shapes, layer.top_k, _dtype_name(layer), tokens
        up, (down, _) = self.loader.try_get_optimal_moe_config(
            *key, block_shape=layer.block_shape, return_down_config=True
        )
        return {"up": up, "down": down or up}

    def adapted_ids(self, layer: Layer, ids: Tensor) -> Tensor:
        return ids.masked_fill(ids >= layer.experts, -1)

    def run(self, layer: Layer, hidden: Tensor, experts: sk.Experts, weights: Tensor, ids: Tensor) -> Tensor:
        arguments = hidden, experts.gate_up, experts.down, weights, ids
        try:
            return self.layer_module.fused_experts_impl(
                *arguments, filter_expert=layer.ep > 1, **_scales(layer, experts)
            )
        finally:
            # Its cache of TMA descriptors would keep 64 of the check's copies of the weights alive.
            importlib.import_module(self.modules[2]).clear_b_tma_desc_cache()


class VLLM(Engine):
    title, tested_version, variable = "vLLM", "0.36.0", "VLLM_TUNED_CONFIG_FOLDER"
    hides_shipped_tables, products, uses_tma = False, ("up",), True
    modules = ("vllm.model_executor.layers.fused_moe.fused_moe",) * 3

    def paths(self, layer: Layer) -> dict[str, Path]:
        key = layer.experts, layer.intermediate, _dtype_name(layer), layer.block_shape
        return {"up": Path(self.loader.get_config_file_name(*key))}

    def configs(self, layer: Layer, tokens: int) -> dict[str, Config]:
        key = *layer.shapes, layer.top_k, _dtype_name(layer), tokens
        return {"up": self.loader.try_get_optimal_moe_config(*key, block_shape=layer.block_shape)}

    def run(self, layer: Layer, hidden: Tensor, experts: sk.Experts, weights: Tensor, ids: Tensor) -> Tensor:
        options = _scales(layer, experts)
        if layer.ep > 1:
            options |= {"global_num_experts": layer.routed_experts, "expert_map": _expert_map(layer, ids.device)}
        return self.layer_module.fused_experts_impl(hidden, experts.gate_up, experts.down, weights, ids, **options)


@functools.cache
def _expert_map(layer: Layer, device: torch.device) -> Tensor:
    """Each expert's index on the first rank, or -1. It is made once, so that it is no part of the layer's time."""
    indices = torch.arange(layer.routed_experts, dtype=torch.int32, device=device)
    return indices.masked_fill(indices >= layer.experts, -1)


ENGINES: dict[str, Engine] = {"sglang": SGLang(), "vllm": VLLM()}
