"""Keep the built-in ops' tuned tables and recorded results in step with their source.

Each table and result carries a stamp: the hash of the source that was measured.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer

import workbench as wb
from scripts import record_results, ship_tables, write_figures
from scripts._measuring import require_gpu
from scripts._paths import ROOT
from scripts._recordings import matches, part_hash, parts
from workbench.declaring import STAMPS, literal_fingerprint, restamped

ADVICE = """Run one of:
  make restamp     if the edit should not change the machine code or the launches (needs no GPU)
  make regenerate  to sweep and time those ops again (needs a GPU)
  make stale       to mark them as stale until someone does (needs no GPU)"""

app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def out_of_date() -> list[str]:
    return [name for name, op in wb.ops.items() if not matches(op)]


def unmarked() -> list[str]:
    """The ops whose table or results neither match their source nor are marked stale."""
    return [name for name in out_of_date() if name not in json.loads(STAMPS.read_bytes())["stale"]]


def _save(proven: dict[str, dict[str, str]] | None = None, stale: list[str] | None = None) -> None:
    """Also takes the mark off an op that matches again, and brings the figures in the docs up to date."""
    stamps = json.loads(STAMPS.read_bytes())
    stamps["restamped"] |= proven or {}
    STAMPS.write_text(json.dumps(stamps))
    restamped.cache_clear()
    stamps["stale"] = [name for name in out_of_date() if name in [*stamps["stale"], *(stale or [])]]
    STAMPS.write_text(json.dumps(stamps, indent=1, sort_keys=True) + "\n")
    write_figures.write()


def _describe(tree: Path, *arguments: str) -> Any:
    """Runs that tree's own script on that tree's own packages."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tree), str(tree / "kernels"), *sys.path])}
    environment["SERVING_KERNELS_TABLES"] = os.devnull  # the shipped tables alone, without the developer's
    command = [sys.executable, "-m", "scripts.describe_launches", *arguments]
    return json.loads(subprocess.check_output(command, cwd=tree, env=environment))


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=ROOT)


def _proven_equal(old_tree: Path, names: list[str]) -> dict[str, dict[str, str]]:
    stamps = _describe(old_tree)  # of the ops that matched their source there
    for name in set(names) - stamps.keys():
        print(f"{name}: its table and results do not match that revision either; name another with --base")
    changed = [
        (name, part)
        for name in names
        for part in parts(wb.ops[name])
        if part in stamps.get(name, {}) and part_hash(wb.ops[name], part) != stamps[name][part]
    ]
    proven = {}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = [[pool.submit(_describe, tree, *each) for tree in (old_tree, ROOT)] for each in changed]
        for (name, part), (old_job, new_job) in zip(changed, jobs, strict=True):
            old, new = old_job.result(), new_job.result()
            if different := [call for call in old if new.get(call) != old[call]]:
                print(f"{name} {part}: {len(different)} of {len(old)} calls differ, first at {different[0]}")
            else:
                print(f"{name} {part}: the same in all {len(old)} calls", flush=True)
                source = literal_fingerprint(parts(wb.ops[name])[part])
                proven[f"{name} {part}"] = {"source": source, "stamp": stamps[name][part]}
    return proven


@app.command()
def restamp(
    base: Annotated[str | None, typer.Option(help="A revision whose source matches the stamps.")] = None,
) -> None:
    """Prove that the machine code and the launches are as they were measured, and let the stamps stand."""
    proven = {}
    if names := out_of_date():
        stamped_files = [str(STAMPS), "*/tuned/*", "workbench/recorded"]
        base = base or _git("log", "-1", "--format=%h", "--", *stamped_files).decode().strip()
        print(f"Compiling {', '.join(names)} here and at {base}.", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["tar", "-xC", folder], input=_git("archive", base), check=True)
            proven = _proven_equal(Path(folder), names)
    _save(proven)
    if left := unmarked():
        raise SystemExit(f"Not restamped: {', '.join(left)}. Run `make regenerate` on a GPU, or `make stale`.")
    print("Every table and result matches its source, or is marked stale.")


@app.command()
def stale() -> None:
    """Mark the ops whose source has changed. Their tables go on serving, and the docs flag their figures."""
    _save(stale=(names := out_of_date()))
    print(f"Marked stale: {', '.join(names) or 'nothing'}.")


@app.command()
def regenerate(
    ops: Annotated[list[str] | None, typer.Argument(help="By default, those that do not match their source.")] = None,
    budget: Annotated[float, typer.Option(help="Seconds to search each op's configs; inf tries them all.")] = 120,
) -> None:
    """Sweep and time ops again, and rewrite their tables, recorded results and figures. Needs a GPU."""
    require_gpu()
    for name in ops or out_of_date():
        ship_tables.ship_op(name, budget)
        record_results.record_op(name)
    _save()


if __name__ == "__main__":
    app()
