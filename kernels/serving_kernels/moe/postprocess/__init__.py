"""Turn a router's logical choice into the slots that an MoE layer dispatches."""

import torch

from ... import _arguments as check
from ..._compiling import call_op
from ...runtime._backends import Backends, power_of_two
from ...runtime._replay import replayable
from ...runtime._table_format import Value
from ._types import PostProcess, Routing, empty_routing, fields_of, prepared

__all__ = ["PostProcess", "Routing", "topk_postprocess"]

MOST_SLOTS = 32


def _case(weights: torch.Tensor, ids: torch.Tensor, post: PostProcess) -> dict[str, Value]:
    return {"counted": post.load is not None, "top_k": ids.shape[1], "tokens": power_of_two(ids.shape[0])}


def _empty(weights: torch.Tensor, ids: torch.Tensor, post: PostProcess) -> Routing:
    return empty_routing(ids, ids.shape[1], post)


_backends = Backends("topk_postprocess", __name__, untuned="cuda", case=_case, empty=_empty, counted=False)


def topk_postprocess(weights: torch.Tensor, ids: torch.Tensor, post: PostProcess, *, backend: str = "auto") -> Routing:
    """Apply `post` to any router's `weights` and `ids` [tokens, top_k], which are left unchanged.

    `topk_route(..., post=post)` gives the same result without this second launch.
    """
    if torch.compiler.is_compiling():
        return Routing(*call_op(torch.ops.serving_kernels.topk_postprocess, weights, ids, *fields_of(post), backend))
    return _topk_postprocess(weights, ids, post, backend)


@replayable(containers=["post"])
def _topk_postprocess(weights: torch.Tensor, ids: torch.Tensor, post: PostProcess, backend: str) -> Routing:
    check.tensor("weights", weights, check.FLOATS, (2,))
    check.tensor("ids", ids, check.INTEGERS, (2,), weights.device)
    if ids.shape != weights.shape:
        raise ValueError(f"ids has shape {list(ids.shape)} but weights has {list(weights.shape)}")
    if not 1 <= ids.shape[1] <= MOST_SLOTS:
        raise ValueError(f"ids has {ids.shape[1]} columns but must have 1 to {MOST_SLOTS}")
    return _backends.run(backend, ids.device, weights, ids, prepared(post, ids.device, experts=None))
