"""Benchmark the built-in ops, all or those named, and write the recording that the docs and CPU machines show."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

import workbench as wb
from scripts._measuring import require_gpu
from scripts._paths import RECORDED
from scripts._recordings import missing_cases, selections
from workbench.common import says_out_of_memory
from workbench.declaring import Case, plain
from workbench.model_shapes import cases_of
from workbench.storage import save


def joined(old: wb.Bench, new: wb.Bench, cases: list[Case]) -> wb.Bench:
    """One table with the rows of both runs, in the order of `cases`, and the newer run's date and floors."""
    conditions = [(b.machine.card, b.machine.versions, b.entrants, b.method, b.producer) for b in (old, new)]
    if conditions[0] != conditions[1] or not (old.floors and new.floors):
        raise SystemExit(f"{new.op} was recorded on another GPU, or with other code: record all its cases again")
    order = list(map(plain, cases))
    return dataclasses.replace(
        new,
        floors=dataclasses.replace(new.floors, tflops=old.floors.tflops | new.floors.tflops),
        timings=sorted([*old.timings, *new.timings], key=lambda timing: order.index(timing.case)),
        left_out=list(dict.fromkeys([*old.left_out, *new.left_out])),
    )


def _benches(path: Path) -> dict[str, wb.Bench]:
    return {bench.op: bench for bench in wb.load(path) if bench.op in wb.ops}


def _store(bench: wb.Bench, path: Path) -> None:
    print(bench, flush=True)
    for reason in filter(says_out_of_memory, bench.left_out):  # the ratio would be to a slower peer
        raise SystemExit(f"Not recorded, because the GPU was too full for {reason}")
    save(list((_benches(path) | {bench.op: bench}).values()), path)


def _complete(op: wb.Op, selection: dict[str, Any], path: Path) -> None:
    """Each case is saved as soon as it is timed, so an interrupted run loses one at most."""
    bench, cases = _benches(path).get(op.name), cases_of(op, [], selection)
    for case in cases if bench is None else missing_cases(bench, selection):
        timed = wb.bench(op, **case)
        _store(bench := timed if bench is None else joined(bench, timed, cases), path)


def record_op(name: str, only_missing: bool = False) -> None:
    for file, selection in selections(name).items():
        if only_missing:
            _complete(wb.ops[name], selection, RECORDED / file)
        else:
            _store(wb.bench(wb.ops[name], **selection), RECORDED / file)


def main(
    ops: Annotated[list[str] | None, typer.Argument()] = None,
    missing: Annotated[bool, typer.Option(help="Time only the cases that the recording lacks.")] = False,
) -> None:
    require_gpu()
    for name in ops or wb.ops:
        record_op(name, missing)


if __name__ == "__main__":
    typer.run(main)
