"""`wb.sweep` and `wb.audit`: tune configs, and recheck the tuned tables."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from serving_kernels.tooling import arguments as argument

from ..declaring import Impl, Op, resolve, values_of, with_space
from ..isolation import gpu_lock
from ..model_shapes import cases_of
from ..storage import record, recorded_sweep
from ..tuning import Audit, CustomTimer, Store, Sweep, SweepSettings, default_store, run_audit, run_sweep
from ..views import progress_bar
from ._bench import chosen_method, has_parameter
from ._tensors import Tensors, with_tensors

PathLike = str | os.PathLike[str]


def sweep(
    *targets: Op | Impl,
    where: Callable[..., Any] | None = None,
    budget: float | None = None,
    timeout: float = 60.0,
    cache: str | None = None,
    store: PathLike | None = None,
    fresh: bool = False,
    thorough: bool = True,
    timer: CustomTimer | None = None,
    ray: bool | Literal["gpu", "cpu"] = False,
    chain: bool | None = None,
    tensors: Tensors = None,
    search: str | None = None,
    **narrow: Any,
) -> Sweep:
    """Check and time every config on every case, in a worker process. Raises `SweepFailed` if none is right.

    Other keywords narrow the cases, or replace the values swept for a config parameter. Without a GPU
    every config is still checked and compiled.

    model, tensors: as in `check`.
    chain, cache: the time that ranks the configs, as in `bench`.
    where: takes case and config parameters by name, and says whether to try the config.
    search: "local" tries only the promising configs, for a space too large to try whole. The default is "exhaustive".
    budget: seconds for the search, over all cases. The last re-measurements and the winners' checks take extra time.
    timeout: seconds after which a config counts as hung.
    store: the file that results are kept in and resumed from; by default one in the cache folder.
    fresh: True measures everything again.
    thorough: False checks the winners only in the given layout, as in `check`.
    timer: `(run, config) -> microseconds`, in place of timing a CUDA graph.
    ray: True spreads the cases over the Ray cluster that this process is connected to. It uses GPUs if the cluster
        has any or can scale up to any. "gpu" waits for one in any case, and "cpu" never asks for one.
    """
    cache, chain = chosen_method(resolve(targets)[0].op, cache, chain, narrow)
    if search is not None and has_parameter(resolve(targets)[0].op, "search"):
        narrow["search"], search = search, None
    argument.one_of("search", search, ("exhaustive", "local", None))
    impls = impls_to_tune(with_tensors(targets, tensors, narrow), narrow)
    op = impls[0].op
    cases = cases_of(op, [], narrow)
    require_seconds(timeout=timeout, budget=1 if budget is None else budget)
    if isinstance(ray, str):
        argument.one_of("ray", ray, ("gpu", "cpu", True, False))

    settings = SweepSettings(
        impls, cache, timer, where, timeout, thorough, budget, on_ray=ray, chain=chain, search=search or "exhaustive"
    )
    with gpu_lock(), progress_bar(f"sweeping {op.name}") as progress:
        result = run_sweep(settings, cases, chosen_store(op, store), progress, fresh=fresh)
    if not result.best:
        return dataclasses.replace(result, recorded=recorded_sweep(impls, cases, cache, chain))
    record(result, impls, cases)
    return result


def audit(op: Op, table: PathLike | None = None, *, timer: CustomTimer | None = None) -> Audit:
    """Recheck the op's tuned tables for this GPU, the user's and the shipped one, or only `table`.

    An entry is wrong if its config fails `check`, stale if the kernel has changed since the sweep, and
    beaten if two sweeps in a row find a config over 5% faster. `timer` is as in `sweep`.
    """
    if not isinstance(op, Op):
        raise TypeError(f"op is {op!r} but must be an op from @wb.op")
    with gpu_lock(), progress_bar(f"auditing {op.name}") as progress:
        return run_audit(op, None if table is None else Path(table).expanduser(), progress, timer)


def impls_to_tune(targets: Sequence[Op | Impl], narrow: dict[str, Any]) -> list[Impl]:
    """Resolve the targets, and move the keywords that are config parameters from `narrow` into their spaces."""
    impls = resolve(targets)
    if any(isinstance(target, Op) for target in targets):
        impls = [impl for impl in impls if impl.space] or impls
    spaces = {name: narrow.pop(name) for name in list(narrow) if any(name in impl.space for impl in impls)}
    spaces = {name: values if isinstance(values, range) else values_of(values) for name, values in spaces.items()}
    return [with_space(impl, {name: spaces[name] for name in spaces if name in impl.space}) for impl in impls]


def chosen_store(op: Op, path: PathLike | None) -> Store:
    if path is None:
        return default_store(op.name)
    store = Store(Path(path).expanduser())
    store.require_own_file()
    return store


def require_seconds(**limits: float) -> None:
    for name, seconds in limits.items():
        if argument.number(name, seconds) <= 0:
            raise ValueError(f"{name} is {seconds} but must be a positive number of seconds")
