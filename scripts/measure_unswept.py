"""How far `auto` is from the best config at sizes and models that the tables were not swept on. Needs a GPU."""

import sys
from typing import Any

import torch

import workbench as wb
from scripts._measuring import batch_parameter, report, require_gpu
from serving_kernels.runtime import tuned_choice
from workbench.declaring import label

SIZES = [3, 100, 777, 3000]
# For each op, first what was swept at other sizes, and then models that were not swept at all.
CASES: dict[str, dict[str, Any]] = {
    "topk_route": {
        "post": "none",
        "model": ["deepseek-v3", "kimi-k2", "qwen3", "gpt-oss-120b", "mixtral", "glm-4.5", "deepseek-v2-lite"],
    },
    "topk_postprocess": {"post": "map+mask+count", "model": ["deepseek-v3", "gpt-oss-120b"]},
    "align_blocks": {"model": ["deepseek-v3", "gpt-oss-120b"]},
    "permute": {"model": ["deepseek-v3", "gpt-oss-120b"]},
    "sum_reduce": {"model": ["deepseek-v3", "gpt-oss-120b"]},
    "fused_reduce": {"model": ["deepseek-v3", "gpt-oss-120b"]},
    "apply_bitmask": {"dtype": torch.float32, "model": ["qwen3", "mixtral"]},
    "masked_argmax": {"dtype": torch.float32, "model": ["qwen3", "mixtral"]},
}


def excess(sweep: wb.Sweep, case: dict[str, Any]) -> float:
    """`auto`'s time over the least among the shortlist, of which it is one."""
    choice = tuned_choice(sweep.op, sweep.machine.arch, sweep.table_cases[label(case)])
    if choice is None:
        raise SystemExit(f"{sweep.op} has no table for {sweep.machine.arch}: run `make regenerate` first.")
    shortlist = [trial for trial in sweep.trials if trial.case == case and trial.status == "confirmed"]
    (auto,) = (trial for trial in shortlist if trial.is_incumbent and trial.impl == choice.backend)
    return (auto.us or 0) / min(trial.us or 0 for trial in shortlist)


def rows_of(sweep: wb.Sweep, size: str) -> list[dict[str, str]]:
    cases = [trial.case for trial in sweep.best]
    varying = [name for name in cases[0] if name != size and len({str(case[name]) for case in cases}) > 1]
    rows: dict[str, dict[str, str]] = {}
    for case in cases:
        title, ratio = label({name: case[name] for name in varying}), excess(sweep, case)
        row = rows.setdefault(title, {"Op": f"`{sweep.op}`", "Case": title})
        row[str(case[size])] = f"**{ratio:.2f}**" if ratio > 1.05 else f"{ratio:.2f}"
    return list(rows.values())


def main(names: list[str]) -> None:
    require_gpu()
    rows = []
    for name in names:
        op = wb.ops[name]
        size = batch_parameter(op)
        cases: dict[str, Any] = CASES[name] | {size: SIZES}
        rows += rows_of(wb.sweep(op, thorough=False, **cases), size)
    report(rows)


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES))
