"""Run a step in CUDA graphs: which sizes to capture, the runner that replays them, and whether to use them at all."""

from ._capture import CaptureError, capture_graph
from ._policy import GraphPolicy
from ._replay import is_capturing
from ._runner import GraphRunner
from ._sizes import PHASES, capture_sizes
from ._streams import private_stream

__all__ = ["CaptureError", "GraphPolicy", "GraphRunner", "capture_sizes", "is_capturing"]
