"""Check `auto` at ten times each op's largest benchmarked batch, and take its time and memory. Needs an 80 GB GPU."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch

import workbench as wb
from scripts._measuring import batch_parameter, report, require_gpu
from workbench.checking import Expectation
from workbench.common import interleaved, map_tensors, tensors_in
from workbench.declaring import make_inputs
from workbench.timing import GraphTimer
from workbench.views import microseconds

ROUNDS = 7
COLUMNS = 448
UPDATED = {"apply_bitmask": ["logits"]}
# These cannot be checked a few columns at a time: the experts' depend on each other, and a message's share a scale.
NOT_BY_COLUMNS = ["fused_experts", "moe_layer", "pack_tokens", "unpack_tokens"]


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.2f}"


def columns_of(value: Any, hidden: int | None, start: int) -> Any:
    return map_tensors(lambda _, t: t[..., start : start + COLUMNS] if t.shape[-1:] == (hidden,) else t, value)


def require_right(op: wb.Op, case: dict[str, Any], call: Callable[..., Any]) -> None:
    """Raises `Mismatch`. Hidden columns are independent, so they go a few at a time: in float64 not all would fit."""
    inputs, hidden = make_inputs(op, case), case.get("hidden")
    given = inputs | {name: inputs[name].clone() for name in UPDATED.get(op.name, [])}
    results = call(**inputs)
    for start in range(0, hidden or 1, COLUMNS):
        expected = Expectation(op, columns_of(given, hidden, start))
        expected.verify(expected.outputs(*columns_of((inputs, results), hidden, start)))


def measure(op: wb.Op, case: dict[str, Any]) -> tuple[float, dict[str, str]]:
    """Microseconds, and what one call is given and allocates."""
    call, inputs = op["auto"].function, make_inputs(op, case)
    given = sum(tensor.nbytes for tensor in tensors_in(inputs).values())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = call(**inputs)
    after, peak = (torch.cuda.memory_stats()[f"requested_bytes.all.{when}"] for when in ("current", "peak"))
    del inputs, results
    torch.cuda.empty_cache()
    graph_timer = GraphTimer(
        functools.partial(make_inputs, op, case), op.cache, UPDATED.get(op.name, []), after - before
    )
    (samples,) = interleaved([graph_timer.sampler(call)], ROUNDS)
    memory = {"Arguments, MB": given, "Results, MB": after - before, "Scratch, MB": peak - after}
    return statistics.median(samples), {title: megabytes(count) for title, count in memory.items()}


def row_of(op: wb.Op) -> dict[str, Any]:
    size = batch_parameter(op)
    usual = max(op.cases, key=lambda case: case[size])
    case = usual | {size: 10 * usual[size]}
    require_right(op, case, op["auto"].function)
    torch.cuda.empty_cache()
    us, memory = measure(op, case)
    return {"Op": f"`{op.name}`", "Batch": f"{case[size]:,}", "us": microseconds(us), **memory}


if __name__ == "__main__":
    require_gpu()
    report([row_of(op) for op in wb.ops.values() if op.name not in NOT_BY_COLUMNS])
