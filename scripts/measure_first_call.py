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
    rest = {f"`{name}`": {backend: first_call(op, backend) for backend in BACKENDS} for name, op in wb.ops.items()}
    return {"a process's first kernel, which also loads the compiler": opening} | rest


def main() -> None:
    require_gpu()
    with tempfile.TemporaryDirectory() as folder:
        cold, cached = (json.loads(output_of("measure_first_call", "once", caches=Path(folder))) for _ in range(2))
    report(
        [
            {"Seconds": title}
            | {f"`{backend}`, compiling": f"{cold[title][backend]:.2f}" for backend in BACKENDS}
            | {f"`{backend}`, from disk": f"{cached[title][backend]:.3f}" for backend in BACKENDS}
            for title in cold
        ]
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["once"]:
        print(json.dumps(first_calls()))
    else:
        main()
