"""Expert parallelism: place the experts on ranks, and move tokens and weights between the ranks."""

from ._expert_parallel import CapacityError, Dispatched, ExpertParallel
from ._rebalance import rebalance
from .pack import PackedTokens, pack_tokens
from .placement import Placement
from .unpack import unpack_tokens

# The others are public as `serving_kernels.<name>`.
__all__ = ["CapacityError", "Dispatched", "ExpertParallel"]
