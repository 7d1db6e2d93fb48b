"""`wb.tune_moe`: search an engine's configs, prove the new tables through its own loader, and write them."""

import functools
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from serving_kernels.tooling import arguments as argument

from .. import commands
from ..checking import TIMEOUT, Checker, check_case, compile_ahead
from ..common import Progress
from ..declaring import Case, Config, Impl, values_of
from ..isolation import CompilePool, Worker, WorkerKilled, gpu_lock
from ..tuning import CustomTimer, SweepTimer
from ..views import progress_bar
from ._engines import Tables
from ._op import engine_moe, run_layer
from ._result import MoeTuning, SizeTimes
from ._tables import SIZES, Installed

_ROUNDS = 15


def tune_moe(
    engine: str,
    model: Any,
    *,
    out: str | os.PathLike[str],
    tp: int = 1,
    ep: int = 1,
    dtype: str | None = None,
    routing: Any = None,
    fused_shared: bool | None = None,
    tokens: int | Sequence[int] = SIZES,
    budget: float | None = 180.0,
    store: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    timer: CustomTimer | None = None,
) -> MoeTuning:
    """Tune the installed engine's Triton MoE kernel for one model, and write its tables under the folder `out`.

    Nothing is written unless every config in the tables passes its check. A file that is replaced is kept beside the
    new one, with `.bak` at the end of its name.

    engine, model, tp, ep, dtype, routing, fused_shared: as in `engine_moe`.
    tokens: the batch sizes to tune. The others keep the config that they have now.
    budget, store, fresh, timer: as in `sweep`. A run that was interrupted resumes from the store.
    """
    started, folder = time.monotonic(), Path(out).expanduser().absolute()
    listed = values_of(list(tokens) if isinstance(tokens, tuple) else tokens)
    if not (sizes := sorted({argument.integer("tokens", size, 1) for size in listed})):
        raise ValueError("tokens has no values")
    commands.require_seconds(budget=1 if budget is None else budget)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"out is the file {folder}, but must be a folder")
    impl = engine_moe(engine, model, tp=tp, ep=ep, dtype=dtype, routing=routing, fused_shared=fused_shared)
    installed = impl._tables
    assert isinstance(installed, Installed)
    (parent := (folder / installed.paths["up"]).parent).mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=parent).close()  # raises now, and not after the search, if it cannot be written
    installed.starting_tables(folder)

    _warm_up(impl)
    sweep = commands.sweep(
        impl, search="local", tokens=sizes, budget=budget, timeout=TIMEOUT, store=store, fresh=fresh, timer=timer
    )
    # The folder is read again, since another run may have added sizes to it meanwhile.
    tables = installed.with_winners(installed.starting_tables(folder), sweep)
    with tempfile.TemporaryDirectory() as staging, gpu_lock(), progress_bar("checking the tables") as progress:
        installed.write(tables, Path(staging))
        installed.require_loaded(tables, Path(staging))
        tuned = [trial.case["tokens"] for trial in sweep.best]
        times, faults = _check_and_time(impl, installed, tables, Path(staging), tuned, timer, progress)
    kept = installed.write(tables, folder)
    return MoeTuning(
        f"{installed.engine.title} {installed.version}",
        f"{installed.layer}, {'random' if routing is None else 'recorded'} routing",
        installed.engine.variable,
        folder,
        [folder / path for path in installed.paths.values()],
        sweep,
        [*faults, *_notes(installed, kept)],
        round(time.monotonic() - started, 1),
        times,
    )


def _warm_up(impl: Impl) -> None:
    """The engine builds its CUDA kernels at their first use, which must neither use up the budget nor count as a hang.

    With TMA in the down product, SGLang keeps the rows in another order, and needs other kernels for that.
    """
    with gpu_lock(), Worker(Checker([impl])) as worker:
        for config in [{"down_USE_TMA": value} for value in impl.space.get("down_USE_TMA", ())] or [{}]:
            _failure(worker, impl.name, impl.op.cases[0], config)


def _check_and_time(
    impl: Impl,
    installed: Installed,
    tables: Tables,
    folder: Path,
    tuned: list[int],
    timer: CustomTimer | None,
    progress: Progress,
) -> tuple[list[SizeTimes], list[str]]:
    """Check every entry of the tables in the folder. Time the tuned sizes afresh, taking turns with the baselines."""
    sources: dict[str, Tables | Path] = {"after": folder, "before": installed.tables, "defaults": {}}
    launch = functools.partial(run_layer, installed.engine, installed.layer)
    impls = [Impl(impl.op, name, functools.partial(launch, source)) for name, source in sources.items()]
    cases = [impl.op.cases[0] | {"tokens": size} for size in tables["up"]]
    times, faults = [], []
    progress.expect(len(cases))
    with Worker(SweepTimer(impls, impl.op.cache, timer, chain=timer is None)) as worker:
        with CompilePool(impls, worker.call("machine").arch) as pool:
            compile_ahead(worker, pool, [(case, [("after", {}), ("defaults", {})]) for case in cases], False)
        for case in cases:
            check_case(worker, "after", case, {}, thorough=False)
            if (size := case["tokens"]) in tuned:
                failures = {name: _failure(worker, name, case, {}) for name in ("before", "defaults")}
                faults += [f"At {size} tokens, '{name}' fails: {text}" for name, text in failures.items() if text]
                names = [name for name in sources if not failures.get(name)]
                samples = worker.call("remeasure", [(name, {}) for name in names], case, _ROUNDS, timeout=TIMEOUT)
                configs = {product: table[size] for product, table in tables.items()}
                times.append(SizeTimes(size, configs, dict(zip(names, samples, strict=True))))
            progress.advance()
    return times, faults


def _failure(worker: Worker, name: str, case: Case, config: Config) -> str:
    """A table from another GPU or Triton release may hold a config that is wrong here, or cannot launch."""
    try:
        check_case(worker, name, case, config, thorough=False)
    except WorkerKilled:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}".partition("\n")[0]
    return ""


def _notes(installed: Installed, kept: list[Path]) -> Iterator[str]:
    engine = installed.engine
    if not installed.tables:
        yield f"{engine.title} had no table for this layer on this GPU, so before it used its defaults."
    if installed.layer.shared:
        flags = "If you serve with --disable-shared-experts-fusion, tune with --no-fused-shared."
        yield f"The shared expert counts as one more routed expert, as SGLang runs it by default. {flags}"
    if engine.hides_shipped_tables:
        yield f"With {engine.variable} set, {engine.title} finds none of its own tables, which a draft model may need."
    yield from (f"The file that was there is kept as {path.name}." for path in kept)
