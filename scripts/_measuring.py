"""What the measure_* scripts share. Each prints its part of docs/performance.md."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import workbench as wb
from scripts._markdown import table
from scripts._paths import ROOT
from workbench.common import this_machine

_CACHES = [
    "TRITON_CACHE_DIR",
    "SERVING_KERNELS_CACHE",
    "CUDA_CACHE_PATH",  # NVRTC's
    "SGLANG_JIT_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
]


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("These are real timings, so this needs a GPU.")


def batch_parameter(op: wb.Op) -> str:
    return "tokens" if "tokens" in op.cases[0] else "rows"


def report(*tables: Sequence[dict[str, Any]], remark: str = "") -> None:
    caption = f"Measured on {this_machine()}, with {len(os.sched_getaffinity(0))} CPU cores. {remark}"
    print(*map(table, tables), caption.strip(), sep="\n\n")


def output_of(script: str, *arguments: str, caches: Path | None = None) -> str:
    """Runs it in a process of its own, with compiled kernels and sweeps kept in `caches` if that is given."""
    folders = dict.fromkeys(_CACHES, str(caches)) if caches else {}
    command = [sys.executable, "-m", f"scripts.{script}", *arguments]
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | folders, text=True)
