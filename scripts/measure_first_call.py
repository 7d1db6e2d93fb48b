"""The seconds that each op's first call takes, with empty caches and then in a second process. Needs a GPU."""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch

import workbench as wb
from scripts._measuring import output_of, report, require_gpu
from workbench.declaring import make_inputs

BACKENDS = ["cuda", "triton"]


def first_call(op: wb.Op, backend: str, **change: int) -> float:
    inputs = make_inputs(op, op.cases[0] | change)
    torch.cuda.synchronize()
    start = time.perf_counter()
    op[backend].function(**inputs)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def first_calls() -> dict[str, dict[str, float]]:
    opening = {backend: first_call(wb.ops["sum_reduce"], backend, top_k=2) for backend in BACKENDS}
    rest = {f"`{name}`": {b: first_call(op, b) for b in BACKENDS if b in op.impls} for name, op in wb.ops.items()}
    return {"a process's first kernel, which also loads the compiler": opening} | rest


def main() -> None:
    require_gpu()
    with tempfile.TemporaryDirectory() as folder:
        cold, cached = (json.loads(output_of("measure_first_call", "once", caches=Path(folder))) for _ in range(2))
    report(
        [
            {"Seconds": title}
            | {f"`{b}`, compiling": f"{cold[title][b]:.2f}" if b in cold[title] else "" for b in BACKENDS}
            | {f"`{b}`, from disk": f"{cached[title][b]:.3f}" if b in cold[title] else "" for b in BACKENDS}
            for title in cold
        ]
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["once"]:
        print(json.dumps(first_calls()))
    else:
        main()
