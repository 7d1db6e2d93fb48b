"""Benchmark the built-in ops on this GPU, and write the recording that the docs and machines without one show."""

from pathlib import Path
from typing import Any

import torch

import workbench as wb
from workbench._saving import save

FOLDER = Path(__file__).resolve().parent.parent / "workbench" / "recorded"

# Data that the tables are not tuned on, since a call cannot tell it from that of the ops' own cases.
OTHER_DATA: list[tuple[str, dict[str, Any]]] = [
    ("align_blocks", {"routing": "skewed"}),
    ("apply_bitmask", {"masks": "random"}),
]


def record(name: str, wanted: list[tuple[str, dict[str, Any]]]) -> None:
    benches = []
    for op, cases in wanted:
        benches.append(wb.bench(wb.ops[op], **cases))
        print(benches[-1], flush=True)
        save(benches, FOLDER / name)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("The recording holds real timings, so this needs a GPU.")
    record("bench.json", [(op, {}) for op in wb.ops])
    record("other_data.json", OTHER_DATA)
