"""Launch the two kernels that run `fused_experts` on a few tokens without the tensor cores."""

import math

from torch import Tensor

from ...runtime.sizes import cdiv, next_power_of_2
from ._dot_kernels import Dots, down_dots, gate_up_dots
from ._types import FP8, SCALE_BLOCK, Experts
from .product_kernels import matrix_of

_MAX_ROWS = 16  # each takes four registers for a step's weights
_MAX_EARLY_LOADS = 32


def _dots(experts: Experts, outputs: int, depth: int, slots: int, rows: int, warps: int, bias: Tensor | None) -> Dots:
    """A step is one 16-byte load for each thread and row. The rows divide the outputs, so no load needs their mask."""
    vector, all_groups = 16 // experts.down.itemsize, slots * cdiv(depth, SCALE_BLOCK)
    groups = min(32 * warps * vector // SCALE_BLOCK, next_power_of_2(all_groups))
    return Dots(
        outputs, depth, experts.num_experts, slots, math.gcd(rows, outputs, _MAX_ROWS), groups,
        cdiv(all_groups, groups), vector, fp8=experts.down.dtype == FP8, biased=bias is not None,
    )  # fmt: skip


def run_by_dots(
    hidden: Tensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    shared: Tensor | None,
    out: Tensor,
    up_rows: int,
    up_warps: int,
    down_rows: int,
    down_warps: int,
    early_steps: int,
    options: dict[str, bool],
) -> None:
    (tokens, top_k), width, intermediate = ids.shape, experts.hidden_size, experts.intermediate_size
    up = _dots(experts, intermediate, width, 1, up_rows, up_warps, experts.gate_up_bias)
    down = _dots(experts, width, intermediate, top_k, down_rows, down_warps, experts.down_bias)
    activated = hidden.new_empty((tokens * top_k, intermediate))
    gate_up_dots[(tokens * top_k * intermediate // up.rows,)](
        hidden, hidden.stride(0), matrix_of(experts.gate_up, experts.gate_up_scale, experts.gate_up_bias),
        ids, ids.stride(0), activated, top_k, up._replace(interleaved=bool(experts.interleaved)), experts.activation,
        num_warps=up_warps, **options,
    )  # fmt: skip
    down_dots[(tokens * width // down.rows,)](
        activated, matrix_of(experts.down, experts.down_scale, experts.down_bias), ids, ids.stride(0),
        weights, weights.stride(0), shared, 0 if shared is None else shared.stride(0), out, out.stride(0),
        next_power_of_2(top_k), min(early_steps, down.steps, _MAX_EARLY_LOADS // down.rows), down,
        num_warps=down_warps, **options,
    )  # fmt: skip
