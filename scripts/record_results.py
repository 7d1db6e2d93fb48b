"""Benchmark the built-in ops, all or those named, and write the recording that the docs and CPU machines show."""

import sys

import workbench as wb
from scripts._measuring import require_gpu
from scripts._paths import RECORDED
from scripts._recordings import OTHER_DATA
from workbench.storage import save


def record_op(name: str) -> None:
    for file, cases in {"bench.json": {}, "other_data.json": OTHER_DATA.get(name)}.items():
        if cases is not None:
            benches = {bench.op: bench for bench in wb.load(RECORDED / file) if bench.op in wb.ops}
            benches[name] = wb.bench(wb.ops[name], **cases)
            print(benches[name], flush=True)
            save(list(benches.values()), RECORDED / file)


if __name__ == "__main__":
    require_gpu()
    for op in sys.argv[1:] or wb.ops:
        record_op(op)
