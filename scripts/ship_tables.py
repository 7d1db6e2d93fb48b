"""Sweep the built-in ops on this GPU, and write the tables that ship with them."""

import sys

import torch

import workbench as wb
from serving_kernels.runtime._tables import shipped


def ship(sweep: wb.Sweep) -> None:
    print(sweep, sweep.export(shipped[sweep.op] / f"{sweep.machine.arch}.json"), sep="\n", flush=True)


def ship_16_bit_routers() -> None:
    """They need fewer registers than the op's fp32 cases, which changes the best shape of the grid."""
    ship(wb.sweep(wb.ops["topk_route"]["cuda"], post="none", dtype=torch.bfloat16))


if __name__ == "__main__":
    for name in sys.argv[1:] or wb.ops:
        ship(wb.sweep(wb.ops[name]))
        if name == "topk_route":
            ship_16_bit_routers()
