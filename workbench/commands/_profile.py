"""`wb.profile`: read the hardware counters of one call, or find a recording of them."""

from collections.abc import Mapping
from typing import Any

import torch

from serving_kernels.tooling import arguments as argument

from ..checking import run_check
from ..common import Progress, this_arch, this_machine
from ..declaring import Impl, Op, meta_inputs, only_impl, plain, timed_source
from ..isolation import gpu_lock
from ..profiling import Profile, default_cache, require_profiler, run_profile
from ..storage import record_profile, recorded_profile
from ._assembly import move_config
from ._tensors import Tensors, cases_to_check, with_tensors


def profile(
    target: Op | Impl,
    /,
    *,
    config: Mapping[str, Any] | None = None,
    cache: str | None = None,
    tensors: Tensors = None,
    **case: Any,
) -> Profile:
    """Check one call, run it under Nsight Compute, and say what bounds each kernel that it launches.

    Keywords set config parameters or narrow the cases as in `check`, and the first case left is profiled. The target
    may be a peer. This takes about 15 seconds. Without a GPU the result is the recorded one, or empty.

    config: launcher arguments to use in place of the incumbent's.
    cache: "cold" empties the caches before each kernel. The default is "warm" for an op that has a producer, and
        otherwise the op's own.
    tensors: recorded calls, or a safetensors file, to use in place of the op's cases.
    """
    argument.one_of("cache", cache, ("cold", "warm", None))
    (chosen,) = with_tensors([only_impl(target, preferred="auto")], tensors, case)
    impl, config = only_impl(chosen), dict(config or {})
    move_config(impl, case, config)
    first, cache = cases_to_check(impl.op, case)[0], cache or default_cache(impl.op)
    if not torch.cuda.is_available():
        wanted = plain(impl._tuned(meta_inputs(impl.op, first) if impl.op.table_case else {}, this_arch()) | config)
        empty = Profile(impl.op.name, impl.name, this_machine(), plain(first), wanted, cache, timed_source(impl))
        return recorded_profile(empty)
    require_profiler()
    with gpu_lock():
        (outcome,) = run_check([impl], [first], config, Progress(), isolate=True, thorough=False).outcomes
        if outcome.status != "passed":
            raise ValueError(f"{impl.name} cannot be profiled on this case: {outcome.reason}")
        result = run_profile(impl, first, config, cache)
    record_profile(result)
    return result
