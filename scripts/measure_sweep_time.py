"""Time `wb.sweep` and `triton.autotune` on 200 configs x 5 cases of sum-reduce, from cold caches. Needs a GPU."""

import os
import tempfile
import time
from typing import Any

import torch
import triton
import typer

import workbench as wb
from serving_kernels.moe.reduce.triton_impl import _sum_reduce

TOKENS = [1, 16, 256, 1024, 4096]
SPACE: dict[str, Any] = {
    "BLOCK": [128, 256, 512, 1024, 2048],
    "EVICT": ["", "evict_first"],
    "PDL": [True, False],
    "num_warps": [1, 2, 4, 8, 16],
    "num_stages": [1, 3],
}


def launch(kernel: Any, x: torch.Tensor, out: torch.Tensor, scale: float, **config: Any) -> None:
    tokens, top_k, hidden = x.shape
    arguments = (x, out, x.stride(0), x.stride(1), out.stride(0), scale, top_k, hidden)
    kernel[lambda meta: (tokens * triton.cdiv(hidden, meta["BLOCK"]),)](*arguments, **config)


@wb.ops["sum_reduce"].impl(**SPACE)
def candidate(
    x: torch.Tensor,
    out: torch.Tensor,
    scale: float,
    *,
    BLOCK: int = 1024,
    EVICT: str = "",
    PDL: bool = True,
    num_warps: int = 4,
    num_stages: int = 3,
) -> None:
    options = {"num_warps": num_warps, "num_stages": num_stages, "launch_pdl": PDL}
    launch(_sum_reduce, x, out, scale, BLOCK=BLOCK, EVICT=EVICT, PDL=PDL, **options)


def with_the_workbench() -> None:
    print(wb.sweep(candidate, hidden=7168, tokens=TOKENS))


def with_autotune() -> None:
    configs = []
    for config in wb.grid(**SPACE):
        options = {name: config.pop(name) for name in ("num_warps", "num_stages")}
        configs.append(triton.Config(config | {"launch_pdl": config["PDL"]}, **options))
    for tokens in TOKENS:
        tuner = triton.autotune(configs, key=[])(_sum_reduce)
        with torch.device("cuda"):
            inputs = candidate.op.inputs(tokens)
        launch(tuner, **inputs)
        print(tokens, tuner.best_config, flush=True)


def main(tuner: str = typer.Argument(help="workbench or autotune; one a process, so that each starts cold")) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TRITON_CACHE_DIR=folder, SERVING_KERNELS_CACHE=folder)
        start = time.monotonic()
        {"workbench": with_the_workbench, "autotune": with_autotune}[tuner]()
        print(f"{tuner}: {time.monotonic() - start:.1f} s on {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    typer.run(main)
