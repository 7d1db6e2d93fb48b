"""Measure how often `wb.check` and `torch.testing.assert_close` are right about the corpus and its mutants.

`python -m tests.corpus.measure results.jsonl` adds the kernels that the file lacks, and prints the rates.
"""

import argparse
import contextlib
import datetime
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import triton

import workbench as wb
from scripts._markdown import filled, table
from serving_kernels import runtime
from tests.corpus.kernels import CORPUS
from tests.corpus.mutants import KINDS, first_configs, mutants_of, mutated
from tests.support import ROOT
from workbench.checking._expectation import Expectation
from workbench.isolation import Worker, WorkerLost

RIVALS = {"assert_close": {}, "assert_close at 1e-2": {"rtol": 1e-2, "atol": 1e-2}}
JUDGES = {"wb.check": "`wb.check`", "assert_close": "`assert_close`", "assert_close at 1e-2": "`assert_close` at 1e-2"}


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


def machine():
    versions = f"torch {torch.__version__}, triton {triton.__version__}"
    place = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
    return f"Measured on {place} ({versions}), {datetime.date.today()}."


def measure(name, per_kind):
    impl = CORPUS[name].adopt()
    with contextlib.ExitStack() as stack:
        plain = Worker(PlainRun(impl.op))
        stack.callback(plain.discard)  # it runs mutants with no guard bands, so it must not be reused
        original = plain.call("outputs", impl.function)
        yield {"kernel": name, "mutant": None, "machine": machine()} | verdicts(impl, original)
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


def sections(rows):
    """The measured parts of the README and of the checker's page, by the name of their place."""
    originals, mutants = [r for r in rows if not r["mutant"]], [r for r in rows if r["mutant"]]
    changing = [row for row in mutants if row["changed"]]

    def caught(judge, among):
        count = sum(row[judge] for row in among)
        return f"{count} of {len(among)} ({count / max(1, len(among)):.1%})"

    rates = [
        {"Judge": title, "False alarms": caught(judge, originals), "Wrong mutants caught": caught(judge, changing)}
        for judge, title in JUDGES.items()
    ]
    kinds = [
        {"Bug": kind} | {title: caught(j, [r for r in changing if r["kind"] == kind]) for j, title in JUDGES.items()}
        for kind in KINDS
    ]
    survivors = [
        {"Kernel": f"`{r['kernel']}`", "Bug": r["mutant"], "Largest change": f"{r['largest']:.0e}"}
        | {"`assert_close`": "catches it" if r["assert_close"] else "misses it"}
        for r in sorted(changing, key=lambda row: row["kernel"])
        if not r["wb.check"]
    ]
    same = [row for row in mutants if not row["changed"]]
    alarms = [
        f"{title} rejects {', '.join(sorted(f'`{name}`' for name in names))}."
        for judge, title in JUDGES.items()
        if (names := [row["kernel"] for row in originals if row[judge]])
    ]
    remark = (
        f"Another {len(same)} mutants give the same result on the example. `wb.check` rejects "
        f"{sum(row['wb.check'] for row in same)} of those as well."
    )
    headline = f"{table(rates)}\n\n{' '.join(dict.fromkeys(row['machine'] for row in originals))}"
    details = [headline, "\n".join(alarms), table(kinds), remark, table(survivors) if survivors else ""]
    return {"checker rates": headline, "checker details": "\n\n".join(details)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("kernels", nargs="*", default=[name for name in CORPUS if CORPUS[name].is_installed])
    parser.add_argument("--per-kind", type=int, default=3, help="the most mutants of one kind in one kernel")
    parser.add_argument("--jobs", type=int, default=12, help="0 measures in this process")
    parser.add_argument("--write", action="store_true", help="put the rates in the README and the docs")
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
    found = sections(rows())
    print(found["checker details"])
    if failed := [name for name, code in zip(due, codes, strict=True) if code]:
        sys.exit(f"Not measured: {', '.join(failed)}")
    if options.write:
        for page, place in ((ROOT / "README.md", "checker rates"), (ROOT / "docs" / "checker.md", "checker details")):
            page.write_text(filled(page, place, found[place]))


if __name__ == "__main__":
    main()
