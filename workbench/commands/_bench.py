"""`wb.bench`: time implementations, or find their recorded timings."""

from typing import Any

import torch

from serving_kernels.tooling import arguments as argument

from ..common import this_machine
from ..declaring import Impl, Op, parameters_of, resolve
from ..isolation import gpu_lock
from ..model_shapes import cases_of
from ..storage import record, recorded_bench
from ..timing import ROUNDS, Bench, run_bench
from ..views import progress_bar
from ._tensors import Tensors, with_tensors


def bench(
    *targets: Op | Impl,
    peers: bool = True,
    cache: str | None = None,
    rounds: int = ROUNDS,
    isolate: bool = True,
    chain: bool | None = None,
    tensors: Tensors = None,
    **case: Any,
) -> Bench:
    """Check implementations, then time them beside torch, the installed peers and the floor.

    Other keywords narrow the cases. Without a GPU nothing is run: the result is the recorded one, or empty.

    model, tensors: as in `check`.
    peers: False leaves the peers out, and the ratios are then to the first target.
    chain: whether the time in a chain counts, which is what a call adds between its producer and a consumer. If not,
        the time of calls back to back counts. Both are measured. The default is True, unless `cache` is given.
    cache: "cold" or "warm", in place of the op's own. Both are measured; this one counts.
    isolate: False runs in this process, where a bad kernel can break the CUDA context.
    """
    impls = resolve(with_tensors(targets, tensors, case))
    op = impls[0].op
    impls += [impl for impl in op if peers and impl.is_peer and impl.name not in {named.name for named in impls}]
    cache, chain = chosen_method(op, cache, chain, case)
    cases = cases_of(op, [], case)
    argument.integer("rounds", rounds, 5)
    if not torch.cuda.is_available():
        return recorded_bench(impls, cases, cache, chain) or Bench(op.name, this_machine(), cache, chain=chain)
    with gpu_lock(), progress_bar(f"timing {op.name}") as progress:
        result = run_bench(impls, cases, cache, rounds, isolate, progress, chain)
    record(result, impls, cases)
    return result


def has_parameter(op: Op, name: str) -> bool:
    return name in parameters_of(op.cases) or any(name in impl.space for impl in op)


def chosen_method(op: Op, cache: str | None, chain: Any, narrow: dict[str, Any]) -> tuple[str, bool]:
    """If the op has a parameter of its own named `chain`, the keyword goes into `narrow` like any other."""
    if chain is not None and has_parameter(op, "chain"):
        narrow["chain"], chain = chain, None
    argument.one_of("cache", cache, ("cold", "warm", None))
    argument.one_of("chain", chain, (True, False, None))
    return cache or op.cache, cache is None if chain is None else bool(chain)
