"""Measure how often `wb.check` and `torch.testing.assert_close` are right about the corpus and its mutants.

`python -m tests.corpus.measure results.jsonl` adds the kernels that the file lacks, and prints the rates.
"""

import argparse
import collections
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import workbench as wb
from serving_kernels import runtime
from tests.corpus.kernels import CORPUS
from tests.corpus.mutants import first_configs, mutants_of, mutated
from workbench.checking._expectation import Expectation
from workbench.isolation import Worker, WorkerLost

RIVALS = {"assert_close": {}, "assert_close at 1e-2": {"rtol": 1e-2, "atol": 1e-2}}
JUDGES = ["wb.check", *RIVALS]


class PlainRun:
    """Calls a launcher once on the example, as a unit test would, without the checker's guard bands or second run."""

    def __init__(self, op):
        self.op = op

    def outputs(self, function):
        expectation, inputs = Expectation(self.op, self.op.inputs()), self.op.inputs()
        # This fills `torch.empty`, or a result that was never written could hold an earlier run's right values.
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            with runtime.interpret(), first_configs():
                result = function(**inputs)
        finally:
            torch.use_deterministic_algorithms(False)
        got = expectation.outputs(inputs, result)
        return [(got[name].cpu().clone(), expected.cpu()) for name, expected in expectation.native.items()]


def rejects(pairs, tolerance):
    try:
        for got, expected in pairs:
            is_fp8 = got.is_floating_point() and got.itemsize == 1  # which torch compares only bit by bit
            torch.testing.assert_close(
                *(t.float() if is_fp8 and tolerance else t for t in (got, expected)), **tolerance
            )
    except AssertionError:
        return True
    return False


def change(pairs, original):
    """How many elements differ from the original kernel's, and the largest difference over the largest value."""
    count, largest = 0, 0.0
    for (got, _), (before, _) in zip(pairs, original, strict=True):
        got, before = got.double(), before.double()
        differs = (got != before) & ~(got.isnan() & before.isnan())
        if differs.any():
            count += int(differs.sum())
            error = (got - before)[differs].abs().nan_to_num(torch.inf).max() / before.nan_to_num(0, 0, 0).abs().max()
            largest = max(largest, float(error))
    return {"changed": count, "largest": largest}


def verdicts(impl, pairs):
    """`pairs` is None if the launcher crashed, which any test notices."""
    row = {name: pairs is None or rejects(pairs, tolerance) for name, tolerance in RIVALS.items()}
    try:
        report = wb.check(impl)
    except wb.Mismatch as mismatch:
        return row | {"wb.check": True, "message": str(mismatch).partition("\n")[0]}
    assert report, report
    return row | {"wb.check": False, "message": " ".join(report.notes)}


def measure(name, per_kind):
    impl = CORPUS[name].adopt()
    with Worker(PlainRun(impl.op), reuse=False) as plain:
        original = plain.call("outputs", impl.function)
        yield {"kernel": name, "mutant": None} | verdicts(impl, original)
        mutants = mutants_of(impl, per_kind)
        assert mutants, f"no Triton function of {name} was found"
        for mutant in mutants:
            wrong, row = mutated(impl, mutant), {"kernel": name, "mutant": str(mutant), "kind": mutant.kind}
            try:
                wb.assembly(wrong)
            except Exception:
                continue  # it does not compile, so nobody could ship it
            try:
                pairs = plain.call("outputs", wrong.function, timeout=120)
            except (WorkerLost, IndexError):
                pairs = None
            yield row | (change(pairs, original) if pairs else {"changed": -1}) | verdicts(wrong, pairs)


def report(rows):
    originals, mutants = [r for r in rows if not r["mutant"]], [r for r in rows if r["mutant"]]
    changing = [row for row in mutants if row["changed"]]
    print(f"{len(originals)} kernels, {len(mutants)} mutants, of which {len(changing)} change a result")
    kinds = collections.Counter(row["kind"] for row in changing)
    for judge in JUDGES:
        caught = collections.Counter(row["kind"] for row in changing if row[judge])
        print(f"{judge}: false alarms {[row['kernel'] for row in originals if row[judge]]}")
        print(f"  caught {caught.total()} ({caught.total() / max(1, len(changing)):.1%})")
        print("  " + ", ".join(f"{kind} {caught[kind]}/{count}" for kind, count in kinds.items()))
    for row in changing:
        if not row["wb.check"]:
            print(f"Survived: {row['kernel']}: {row['mutant']}: {row['changed']} elements, by {row['largest']:.1e}")
    for row in mutants:
        if row["wb.check"] and not row["changed"]:
            print(f"Rejected with the same result: {row['kernel']}: {row['mutant']}: {row['message']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("kernels", nargs="*", default=[name for name in CORPUS if CORPUS[name].is_installed])
    parser.add_argument("--per-kind", type=int, default=3, help="the most mutants of one kind in one kernel")
    parser.add_argument("--jobs", type=int, default=12, help="0 measures in this process")
    options = parser.parse_intermixed_args()
    options.results.touch()

    def rows():
        return [json.loads(line) for line in options.results.read_text().splitlines()]

    due = [name for name in options.kernels if name not in {row["kernel"] for row in rows()}]
    if not options.jobs:
        for name in due:
            lines = "".join(json.dumps(row) + "\n" for row in measure(name, options.per_kind))
            with options.results.open("a") as file:
                file.write(lines)
        return
    command = [sys.executable, "-m", __spec__.name, f"--per-kind={options.per_kind}", "--jobs=0", options.results]
    with ThreadPoolExecutor(options.jobs) as threads:
        codes = list(threads.map(lambda name: subprocess.call([*command, name]), due))
    report(rows())
    if failed := [name for name, code in zip(due, codes, strict=True) if code]:
        sys.exit(f"Not measured: {', '.join(failed)}")


if __name__ == "__main__":
    main()
