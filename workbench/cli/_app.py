"""The `workbench` command. It exits with 1 for a fault in a kernel or table, and with 2 for bad input."""

import functools
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from serving_kernels.runtime import NoGpuError

from .. import commands, engines
from ..builtin_ops import BuiltinOps
from ..checking import Mismatch
from ..declaring import find_op_folder, label
from ..profiling import require_profiler
from ..scaffolding import create, next_steps, plan_for
from ..storage import load, save
from ..timing import Bench
from ..tuning import SweepFailed, import_ray
from . import _doctor, _lab
from ._options import (
    Cache,
    Cases,
    Chain,
    Configs,
    ImplNames,
    JsonPath,
    Models,
    OpNames,
    OpsFile,
    TensorsFile,
    assignments,
    given,
    one_config,
    selected_ops,
    selections,
)

_folder = functools.partial(typer.Option, "--dir", file_okay=False)
_input_file = functools.partial(typer.Option, exists=True, dir_okay=False)
_output_file = functools.partial(typer.Option, dir_okay=False)

app = typer.Typer(
    help="Check, time and tune GPU kernels.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
_NOTEBOOKS = Path("workbench-notebooks")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(
    context: typer.Context,
    folder: Annotated[Path, _folder(help="Where your notebooks live.")] = _NOTEBOOKS,
    copy_only: Annotated[bool, typer.Option("--copy-only", help="Do not start JupyterLab.")] = False,
) -> None:
    """Open JupyterLab on your copy of the notebooks. Other options go to Jupyter."""
    copied, kept = _lab.copy_notebooks(folder)
    if copied:
        print(f"Copied {len(copied)} files to {folder}.")
    if kept:
        print(f"Kept your {', '.join(map(str, kept))}. Delete a file to get the shipped one again.")
    if not copy_only:
        sys.stdout.flush()
        command = _lab.lab_command(folder, context.args)
        os.execv(command[0], command)


@app.command()
def doctor() -> None:
    """Report what this machine can do, and how to get what is missing."""
    is_broken = False
    for capability in _doctor.capabilities():
        print(f"{'yes' if capability.works else 'no':4}{capability.name:24}{capability.detail}", flush=True)
        if not capability.works:
            print(f"{'':28}To get it: {capability.remedy}")
            is_broken |= capability.required
    raise typer.Exit(is_broken)


@app.command()
def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name of the op and its function, such as rms_norm.")],
    folder: Annotated[Path | None, _folder(help="Make the op's folder in this one.")] = None,
) -> None:
    """Write a working op to use as a starting point: reference, kernel, declaration, test and notebook.

    In a checkout of the workbench it follows that layout. Elsewhere it writes one folder, NAME.
    """
    plan = plan_for(name, folder, taken=list(BuiltinOps()))
    print("Wrote", *create(plan), sep="\n  ")
    print("Next", *next_steps(plan), sep="\n  ")


@app.command()
def check(
    ops: OpNames = None,
    impl: ImplNames = None,
    case: Cases = None,
    model: Models = None,
    file: OpsFile = None,
    config: Configs = None,
    tensors: TensorsFile = None,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="Also run under compute-sanitizer.")] = False,
    tool: Annotated[str, typer.Option(help="The sanitizer's tool.")] = "memcheck",
) -> None:
    """Compare implementations with their reference."""
    chosen = one_config(config)
    is_wrong = has_error = False
    for op, targets, narrow in (selected := selections(ops, file, impl, case, model)):
        try:
            report = commands.check(*targets, config=chosen, tensors=tensors, sanitize=sanitize and tool, **narrow)
            print(report, flush=True)
            is_wrong |= not any(outcome.status in ("passed", "compiled") for outcome in report.outcomes)
        except Mismatch as mismatch:
            print(mismatch, flush=True)
            is_wrong = True
        except Exception as error:
            if len(selected) == 1:
                raise
            print(f"{op.name} could not be checked: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
            print(*getattr(error, "__notes__", [])[:1], file=sys.stderr, flush=True)
            has_error = True
    raise typer.Exit(1 if is_wrong else 2 * has_error)


@app.command()
def bench(
    ops: OpNames = None,
    impl: ImplNames = None,
    case: Cases = None,
    model: Models = None,
    file: OpsFile = None,
    json: JsonPath = None,
    peers: Annotated[bool, typer.Option(help="Time torch and the installed peers too.")] = True,
    cache: Cache = None,
    chain: Chain = None,
    tensors: TensorsFile = None,
    against: Annotated[Path | None, _input_file(help="Fail if slower than these saved results.")] = None,
    tolerance: Annotated[float, typer.Option(min=0, help="The slowdown that --against allows.")] = 0.05,
    plot: Annotated[Path | None, _output_file(help="Write the figures to this HTML file.")] = None,
) -> None:
    """Time implementations beside their peers and the floor. Without a GPU, show the recorded results."""
    chosen = selections(ops, file, impl, case, model)
    old = {result.op: result for result in load(against) if isinstance(result, Bench)} if against else {}
    if against:
        if not torch.cuda.is_available():
            raise NoGpuError("--against compares fresh timings, which need a GPU")
        if missing := [op.name for op, _, _ in chosen if op.name not in old]:
            raise ValueError(f"{against} has no timings of {', '.join(missing)}; name the ops that it has")
    results = []
    for _, targets, narrow in chosen:
        results.append(
            commands.bench(*targets, peers=peers, cache=cache, **given(chain=chain, tensors=tensors), **narrow)
        )
        print(results[-1], end="\n\n", flush=True)
        if json:
            save(results, json)
    if plot:
        figures = [result.plot().to_html(full_html=False, include_plotlyjs=i == 0) for i, result in enumerate(results)]
        plot.write_text(f'<!doctype html><meta charset="utf-8">{"".join(figures)}', encoding="utf-8")
    if against:
        slower = [(result.op, change) for result in results for change in result.regressions(old[result.op], tolerance)]
        for name, change in slower:
            times = f"{change.old_us:.2f} to {change.new_us:.2f} us"
            print(f"Regression: {name} {change.impl} at {label(change.case)}: {times}")
        if slower:
            raise typer.Exit(1)
        print(f"Nothing is more than {tolerance:.0%} slower than in {against}.")


@app.command()
def sweep(
    ops: OpNames = None,
    impl: ImplNames = None,
    case: Cases = None,
    model: Models = None,
    file: OpsFile = None,
    json: JsonPath = None,
    export: Annotated[bool, typer.Option("--export", help="Write the tables where backend='auto' finds them.")] = False,
    export_to: Annotated[Path | None, typer.Option(help="Write the tables to this folder or .json file.")] = None,
    budget: Annotated[float | None, typer.Option(help="Seconds to search, for each op.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds after which a config counts as hung.")] = 60,
    store: Annotated[Path | None, _output_file(help="The file to keep results in and resume from.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Measure everything again.")] = False,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Spread the cases over this Ray cluster.")] = None,
    cache: Cache = None,
    chain: Chain = None,
    tensors: TensorsFile = None,
    search: Annotated[str | None, typer.Option(help="exhaustive, or local for a space too large to try whole.")] = None,
) -> None:
    """Find the fastest correct config for each case. --case also narrows a config parameter."""
    chosen = selections(ops, file, impl, case, model, configs=True)
    if ray:
        import_ray().init(address=ray)
    elif (export or export_to) and not torch.cuda.is_available():
        raise NoGpuError("a table needs timings, which need a GPU")
    options: dict[str, Any] = {"budget": budget, "timeout": timeout, "store": store, "fresh": fresh, "ray": bool(ray)}
    options |= given(cache=cache, chain=chain, tensors=tensors, search=search)
    results = []
    for _, targets, narrow in chosen:
        results.append(commands.sweep(*targets, **options, **narrow))
        print(results[-1], end="\n\n", flush=True)
        if json:
            save(results, json)
        if export or export_to:
            print(f"Wrote {results[-1].export(export_to)}", flush=True)


@app.command()
def tune_moe(
    engine: Annotated[str, typer.Option(help="sglang or vllm. It must be installed in this environment.")],
    model: Annotated[str, typer.Option("--model", "-m", metavar="NAME|PATH", help="A preset or a config.json.")],
    out: Annotated[Path, typer.Option(help="The folder to write the tables under.")],
    tp: Annotated[int, typer.Option(help="The engine's tensor parallel size.")] = 1,
    ep: Annotated[int, typer.Option(help="The engine's expert parallel size.")] = 1,
    dtype: Annotated[str | None, typer.Option(help="bf16 or fp8. By default, the checkpoint's.")] = None,
    routing: Annotated[
        Path | None, _input_file(help="Recorded calls with expert ids, in place of random ones.")
    ] = None,
    fused_shared: Annotated[
        bool | None, typer.Option(help="Whether SGLang runs the shared expert as one more routed expert.")
    ] = None,
    tokens: Annotated[str | None, typer.Option(metavar="N[,N]", help="Tune only these batch sizes.")] = None,
    budget: Annotated[float | None, typer.Option(help="Seconds to search, over all sizes. By default 180.")] = None,
    store: Annotated[Path | None, _output_file(help="The file to keep results in and resume from.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Measure everything again.")] = False,
) -> None:
    """Tune SGLang's or vLLM's Triton MoE kernel for a model, and write the tables that the engine loads."""
    options = given(dtype=dtype, routing=routing, fused_shared=fused_shared, budget=budget, store=store)
    options |= {} if tokens is None else assignments([f"tokens={tokens}"])
    print(engines.tune_moe(engine, model, out=out, tp=tp, ep=ep, fresh=fresh, **options).to_markdown())


@app.command()
def profile(
    op: Annotated[str, typer.Argument(metavar="OP", help="Built in, written here by `new`, or declared in --file.")],
    impl: ImplNames = None,
    case: Cases = None,
    model: Models = None,
    file: OpsFile = None,
    json: JsonPath = None,
    config: Configs = None,
    cache: Cache = None,
    tensors: TensorsFile = None,
) -> None:
    """Run the first case under Nsight Compute, and say what bounds each kernel."""
    ((_, targets, narrow),) = selections([op], file, impl, case, model)
    require_profiler()
    results = []
    for target in targets:
        results.append(
            commands.profile(target, config=one_config(config), cache=cache, **given(tensors=tensors), **narrow)
        )
        print(results[-1], end="\n\n", flush=True)
        if json:
            save(results, json)


@app.command()
def compare(
    op: Annotated[str, typer.Argument(metavar="OP", help="Built in, written here by `new`, or declared in --file.")],
    before: Annotated[str, typer.Argument(help="A git revision, such as main.")],
    after: Annotated[str | None, typer.Argument(help="Another revision. By default, the working tree.")] = None,
    impl: ImplNames = None,
    case: Cases = None,
    model: Models = None,
    file: OpsFile = None,
    cache: Cache = None,
    chain: Chain = None,
    tensors: TensorsFile = None,
) -> None:
    """Time two git revisions of an op, taking turns in one run, and print a Markdown table for a pull request."""
    ((_, targets, narrow),) = selections([op], file, impl, case, model)
    file = file or (None if op in list(BuiltinOps()) else find_op_folder(op))
    options = given(cache=cache, chain=chain, tensors=tensors)
    print(
        commands.compare_revisions(*targets, before=before, after=after, file=file, **options, **narrow).to_markdown()
    )


@app.command()
def audit(
    ops: OpNames = None,
    file: OpsFile = None,
    table: Annotated[Path | None, _input_file(help="Only this table.")] = None,
) -> None:
    """Recheck the tuned tables, and fail if an entry is wrong, stale or beaten."""
    all_ok = True
    for op in selected_ops(ops, file):
        result = commands.audit(op, table)
        print(result, flush=True)
        all_ok &= result.ok
    raise typer.Exit(not all_ok)


def main() -> None:
    try:
        app(prog_name="workbench")
    except (Mismatch, SweepFailed) as fault:
        print(fault, file=sys.stderr)
        sys.exit(1)
    except (ValueError, TypeError, OSError, ImportError, NoGpuError, torch.OutOfMemoryError) as error:
        print(f"error: {error}", *getattr(error, "__notes__", []), sep="\n", file=sys.stderr)
        sys.exit(2)
