"""What `pytest --nbval` compares: verdicts and example values, but no timings, pictures or progress bars."""

import os
from typing import Any

# The kernels inherit this. A first download of the tokenizer would otherwise add outputs.
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

_NOT_COMPARED = ("stderr", "text/html", "text/markdown", "application/vnd.plotly.v1+json")

_REWRITES = {
    # A result's first line is its verdict. The rest says where it ran and how long it took.
    r"(?ms)^((?:Check|Timings|Sweep) of [^\n]*).*": r"\1",
    # A CPU and a GPU draw different random inputs. The place, count and pattern of the errors remain.
    r"(is wrong: \S+?\[[\d, ]*\]) is \S+ but should be \S+;": r"\1;",
    # NVRTC's wording differs between its releases.
    r"(kernel\.cu\(\d+\): error):.*": r"\1",
}


def pytest_collectstart(collector: Any) -> None:
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += _NOT_COMPARED
        collector.sanitize_patterns.update(_REWRITES)
