"""Tune the Triton MoE kernel of an installed SGLang or vLLM, and write the tables that it loads."""

from ._configs import flattened
from ._engines import ENGINES
from ._op import engine_moe
from ._result import MoeTuning
from ._tune import tune_moe
