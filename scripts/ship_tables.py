"""Sweep the built-in ops on this GPU. Write the tables that ship with them, and the sweeps that the tuner shows."""

import sys
from pathlib import Path

import torch

import workbench as wb
from serving_kernels.runtime._tables import shipped
from workbench._saving import save

RECORDED = Path(__file__).resolve().parent.parent / "workbench" / "recorded"


def ship(sweep: wb.Sweep) -> wb.Sweep:
    print(sweep, sweep.export(shipped[sweep.op] / f"{sweep.machine.arch}.json"), sep="\n", flush=True)
    return sweep


def ship_op(name: str) -> None:
    sweeps = [ship(wb.sweep(wb.ops[name]))]
    if name == "topk_route":
        # 16-bit logits need fewer registers than the op's fp32 cases, which changes the best shape of the grid.
        sweeps.append(ship(wb.sweep(wb.ops[name]["cuda"], post="none", dtype=torch.bfloat16)))
    save(sweeps, RECORDED / f"sweep_{name}.json")


if __name__ == "__main__":
    for op in sys.argv[1:] or wb.ops:
        ship_op(op)
