"""The calls of one signature."""

from dataclasses import dataclass, field
from typing import Any

from ._sample import Sample


@dataclass(eq=False)
class Signature:
    """The calls that had the same shapes, strides, dtypes, aliasing and non-tensor arguments.

    `arguments` has meta tensors. `count` is the number of calls, of which `captured` came during CUDA graph capture.
    `is_limited` says that the memory limit cost this signature samples.
    """

    arguments: dict[str, Any]
    count: int = 0
    captured: int = 0
    is_limited: bool = False
    samples: list[Sample] = field(default_factory=list)
