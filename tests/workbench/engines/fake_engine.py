"""A torch stand-in for an engine's MoE layer and its loader. The tests install this file under both engines' names.

Tiles of 256 x 256 cannot launch, and `num_stages=5` gives a wrong result. `last` holds the configs of the latest call.
"""

import functools
import json
import logging
import os
from pathlib import Path

import torch
import triton

IS_SGLANG = __name__.startswith("sglang")
SHIPPED = os.environ.get("FAKE_SHIPPED_TABLES", "/nowhere")
DEFAULT = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 8}
logger, last = logging.getLogger(__name__), []


def get_config_file_name(E, N, dtype, block_shape=None, down_moe=False):
    return f"E={E},N={N},device_name=Fake{f',dtype={dtype}' * bool(dtype)}{'_down' * down_moe}.json"


@functools.cache
def get_moe_configs(E, N, dtype, block_n=0, block_k=0, down_moe=False):
    folder = Path(os.environ.get("SGLANG_MOE_CONFIG_DIR" if IS_SGLANG else "VLLM_TUNED_CONFIG_FOLDER", SHIPPED))
    folder /= f"configs/triton_{triton.__version__.replace('.', '_')}" * IS_SGLANG
    path = folder / get_config_file_name(E, N, dtype, down_moe=down_moe)
    return {int(size): config for size, config in json.loads(path.read_text()).items()} if path.exists() else None


def try_get_optimal_moe_config(w1_shape, w2_shape, top_k, dtype, M, block_shape=None, return_down_config=False):
    def nearest(down_moe):
        table = get_moe_configs(w2_shape[0], w2_shape[2], dtype, down_moe=down_moe)
        return table and table[min(table, key=lambda size: abs(size - M))]

    up = nearest(False) or DEFAULT
    return (up, (nearest(True), None)) if return_down_config else up


def fused_experts_impl(hidden, w1, w2, weights, ids, expert_map=None, **_):
    up, (down, _) = try_get_optimal_moe_config(w1.shape, w2.shape, 0, None, len(hidden), return_down_config=True)
    last[:] = up, down or up
    if any((config["BLOCK_SIZE_M"], config["BLOCK_SIZE_N"]) == (256, 256) for config in last):
        raise triton.OutOfResources(2**20, 2**17, "shared memory")
    local, total = ids if expert_map is None else expert_map[ids], torch.zeros(hidden.shape, device=hidden.device)
    assert local.max() < len(w1)
    for expert in range(len(w1)):
        gate, value = (hidden.float() @ w1[expert].float().T).bfloat16().float().chunk(2, 1)
        middle = (torch.nn.functional.silu(gate) * value).bfloat16().float()
        total += (weights * (local == expert)).sum(1, keepdim=True) * (middle @ w2[expert].float().T)
    return (total * (1.1 if any(config.get("num_stages") == 5 for config in last) else 1)).to(hidden.dtype)


def clear_b_tma_desc_cache():
    pass


def get_exec():
    pass
