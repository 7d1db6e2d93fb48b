"""SGLang ships the tables of most fp8 layers for the H200 alone. On an H100 they are fairer than its defaults."""

import contextlib
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch


@contextlib.contextmanager
def h200_tables_where_missing() -> Iterator[None]:
    """Have SGLang find its own tables, and for a layer that has none on this GPU, the H200's."""
    package, own = importlib.util.find_spec("sglang"), torch.cuda.get_device_name().replace(" ", "_")
    if package is None or package.origin is None:
        raise SystemExit("This needs SGLang.")
    shipped = Path(package.origin).parent / "srt/layers/moe/moe_runner/triton_utils/configs"
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, SGLANG_MOE_CONFIG_DIR=folder):
        tables = sorted(Path(shutil.copytree(shipped, Path(folder, "configs"))).glob("*/*.json"))
        names = {table.name for table in tables}
        for table in tables:
            name = table.name.replace("NVIDIA_H200", own)
            if name != table.name and name.replace("_down", "") not in names:
                shutil.copy(table, table.with_name(name))
        yield
