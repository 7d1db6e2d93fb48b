"""`check`, `bench`, `sweep`, `tuner` and `audit`: read the arguments, and hand the work to its package."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from serving_kernels import _arguments as argument

from . import _recorded
from ._cases import values_of
from ._machine import this_machine
from ._model_cases import cases_of
from ._op import Impl, Op, resolve, with_space
from ._tensors import tensors_in
from .checking import CheckReport, _check, _sanitizer
from .checking._examiner import Examiner
from .checking._saved import load_tensors
from .isolation import gpu_turn
from .timing import Bench, _bench
from .tuning import Audit, Sweep, _audit, _sweep
from .tuning._store import Store
from .tuning._sweep_timer import CustomTimer
from .views._progress import progress_bar

if TYPE_CHECKING:
    from .panels._tuner import Tuner

PathLike = str | os.PathLike[str]


def check(
    *targets: Op | Impl,
    config: Mapping[str, Any] | None = None,
    tensors: PathLike | None = None,
    thorough: bool = True,
    sanitize: bool | str = False,
    isolate: bool | None = None,
    **case: Any,
) -> CheckReport:
    """Compare implementations with their reference, and raise `Mismatch` at the first fault.

    An op stands for all of its own implementations. Other keywords narrow the cases.

    model: a name in `models`, a config.json or its folder, or a list of them. Each sets those of `experts`,
        `top_k`, `hidden` and `vocab` that the cases have and no keyword gives, and a built-in op's router.
    config: launcher arguments to use in place of the incumbent's.
    tensors: a safetensors file whose tensors replace the same-named arguments of the first case.
    thorough: False leaves out the other layouts, the side stream and the graph replay.
    sanitize: True, or the name of a tool, to also run the cases under compute-sanitizer.
    isolate: whether to run in a worker process. By default a GPU does and the interpreter does not.
    """
    impls, config = resolve(targets), dict(config or {})
    op = impls[0].op
    for impl in impls:
        impl._require_takes(config)
    cases, notes = cases_of(op, op.checks, case), []
    saved = None if tensors is None else load_tensors(tensors)
    if saved:
        cases = cases[:1]
        generated = [name for name in tensors_in(Examiner(impls, saved).inputs(cases[0])) if name not in saved]
        notes.append(f"Saved tensors: {', '.join(saved)}. Generated: {', '.join(generated) or 'none'}.")
    tool = "memcheck" if sanitize is True else sanitize
    if tool:
        _sanitizer.require(tool)
    isolate = torch.cuda.is_available() if isolate is None else isolate
    with gpu_turn(), progress_bar(f"checking {op.name}") as progress:
        report = _check.check(impls, cases, config, saved, isolate, thorough, progress)
    if tool:
        with gpu_turn():
            _sanitizer.sanitize(Examiner(impls, saved), cases, config, tool)
        notes.append(f"compute-sanitizer ({tool}) found nothing.")
    return dataclasses.replace(report, notes=notes)


def bench(
    *targets: Op | Impl,
    peers: bool = True,
    cache: str | None = None,
    rounds: int = _bench.ROUNDS,
    isolate: bool = True,
    **case: Any,
) -> Bench:
    """Check implementations, then time them beside torch, the installed peers and the floor.

    Other keywords narrow the cases. Without a GPU nothing is run: the result is the recorded one, or empty.

    model: as in `check`.
    peers: False leaves the peers out, and the ratios are then to the first target.
    cache: "cold" or "warm", in place of the op's own. Both are measured; this one counts.
    isolate: False runs in this process, where a bad kernel can spoil the CUDA context.
    """
    impls = resolve(targets)
    op = impls[0].op
    impls += [impl for impl in op if peers and impl.is_peer and impl.name not in {named.name for named in impls}]
    cases, cache = cases_of(op, [], case), _cache(op, cache)
    argument.integer("rounds", rounds, 5)
    if not torch.cuda.is_available():
        return _recorded.recorded_bench(impls, cases, cache) or Bench(op.name, this_machine(), cache)
    with gpu_turn(), progress_bar(f"timing {op.name}") as progress:
        result = _bench.bench(impls, cases, cache, rounds, isolate, progress)
    _recorded.record(result, impls, cases)
    return result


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
    ray: bool = False,
    **narrow: Any,
) -> Sweep:
    """Check and time every config on every case, in a worker process. Raises `SweepFailed` if none is right.

    Other keywords narrow the cases, or replace the values swept for a config parameter. Without a GPU
    every config is still checked and compiled.

    model: as in `check`.
    where: takes case and config parameters by name, and says whether to try the config.
    budget: seconds for the search. Confirming and checking the winners comes on top.
    timeout: seconds after which a config counts as hung.
    store: the file that results are kept in and resumed from; by default one in the cache folder.
    fresh: True measures everything again.
    thorough: False gives the winners the plain check alone, as in `check`.
    timer: `(run, config) -> microseconds`, in place of timing a CUDA graph.
    ray: True spreads the cases over the Ray cluster that this process is connected to.
    """
    impls = _to_tune(targets, narrow)
    op = impls[0].op
    cases, cache = cases_of(op, [], narrow), _cache(op, cache)
    _require_seconds(timeout=timeout, budget=1 if budget is None else budget)

    plan = _sweep.make_plan(impls, cache=cache, timer=timer, where=where, timeout=timeout, thorough=thorough)
    kept = _store(op, store)
    with gpu_turn(), progress_bar(f"sweeping {op.name}") as progress:
        result = _sweep.sweep(plan, cases, kept, fresh=fresh, budget=budget, on_ray=ray, progress=progress)
    if not result.best:
        return dataclasses.replace(result, recorded=_recorded.recorded_sweep(impls, cases, cache))
    _recorded.record(result, impls, cases)
    return result


def tuner(
    *targets: Op | Impl,
    peers: bool = True,
    timeout: float = 60.0,
    store: PathLike | None = None,
    timer: CustomTimer | None = None,
    **narrow: Any,
) -> "Tuner":
    """A panel to check, time and sweep configs from, while the notebook stays usable.

    The arguments are those of `sweep`, and `peers` is as in `bench`. Other keywords set the choices on offer.
    """
    from .panels._tuner import Tuner

    impls = _to_tune(targets, narrow)
    _require_seconds(timeout=timeout)
    return Tuner(impls, narrow, peers=peers, timeout=timeout, store=_store(impls[0].op, store), timer=timer)


def audit(op: Op, table: PathLike | None = None, *, timer: CustomTimer | None = None) -> Audit:
    """Recheck the op's tuned tables for this GPU, the user's and the shipped one, or only `table`.

    An entry is wrong if its config fails `check`, stale if the kernel has changed since the sweep, and
    beaten if two sweeps in a row find a config over 5% faster. `timer` is as in `sweep`.
    """
    if not isinstance(op, Op):
        raise TypeError(f"op is {op!r} but must be an op from @wb.op")
    with gpu_turn(), progress_bar(f"auditing {op.name}") as progress:
        return _audit.audit(op, None if table is None else Path(table).expanduser(), progress, timer)


def _cache(op: Op, cache: str | None) -> str:
    argument.one_of("cache", cache, ("cold", "warm", None))
    return cache or op.cache


def _to_tune(targets: Sequence[Op | Impl], narrow: dict[str, Any]) -> list[Impl]:
    """Takes the keywords that are config parameters out of `narrow`."""
    impls = resolve(targets)
    if any(isinstance(target, Op) for target in targets):
        impls = [impl for impl in impls if impl.space] or impls
    spaces = {name: narrow.pop(name) for name in list(narrow) if any(name in impl.space for impl in impls)}
    spaces = {name: values if isinstance(values, range) else values_of(values) for name, values in spaces.items()}
    return [with_space(impl, {name: spaces[name] for name in spaces if name in impl.space}) for impl in impls]


def _store(op: Op, path: PathLike | None) -> Store:
    return _sweep.default_store(op.name) if path is None else Store(Path(path).expanduser())


def _require_seconds(**limits: float) -> None:
    for name, seconds in limits.items():
        if argument.number(name, seconds) <= 0:
            raise ValueError(f"{name} is {seconds} but must be a positive number of seconds")
