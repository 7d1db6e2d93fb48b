"""An installed engine's tables for one layer: what it has now, and writing new ones without losing any."""

import hashlib
import importlib
import importlib.util
import inspect
import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from serving_kernels.tooling import write_atomically

from ..common import version_of
from ..declaring import Config, Inputs
from ..isolation import Worker
from ..tuning import Sweep
from ._configs import by_product, flattened
from ._engines import Engine, Tables
from ._layer import Layer

# The batch sizes of the engines' own tables.
SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)


@dataclass(frozen=True)
class Installed:
    """What the engine's loader found. `source` is a hash of the engine's code, so that an edit is measured again."""

    engine: Engine
    layer: Layer
    version: str
    source: str
    paths: dict[str, Path]
    tables: Tables
    shared_bytes: int
    has_tma: bool

    def incumbent(self, inputs: Inputs) -> Config:
        with self.engine.using(self.tables):
            return flattened(self.engine, self.engine.configs(self.layer, len(inputs["hidden"])))

    def export(self, sweep: Sweep, path: str | None) -> Path:
        if path is None:
            raise ValueError(f"name the folder for {self.engine.title}'s tables")
        folder = Path(path).expanduser()
        self.write(self.with_winners(self.starting_tables(folder), sweep), folder)
        return folder / self.paths["up"]

    def starting_tables(self, folder: Path) -> Tables:
        """The tables in the folder if it has them, or else the engine's present choices, at every usual size.

        The engine takes the entry of the nearest size, so a table of only a few sizes would serve all the others badly.
        """
        for path in filter(Path.exists, (folder / path for path in self.paths.values())):
            _require_table(path)
        with Worker(_Probe(self.engine, self.layer)) as worker:
            tables = worker.call("read", folder) if (folder / self.paths["up"]).exists() else self.tables
            return worker.call("choices", tables, sorted({*SIZES, *itertools.chain(*tables.values())}))

    def with_winners(self, tables: Tables, sweep: Sweep) -> Tables:
        winners = {trial.case["tokens"]: by_product(self.engine, trial.config) for trial in sweep.best}
        return {p: dict(sorted((tables[p] | {n: won[p] for n, won in winners.items()}).items())) for p in tables}

    def require_loaded(self, tables: Tables, folder: Path) -> None:
        with Worker(_Probe(self.engine, self.layer)) as worker:
            if worker.call("read", folder) != tables:
                engine = self.engine
                raise ValueError(
                    f"{engine.title} does not load the new tables when {engine.variable} names their folder"
                )

    def write(self, tables: Tables, folder: Path) -> list[Path]:
        """Return the copies that were kept of the files that were replaced."""
        contents = {
            folder / self.paths[p]: (json.dumps(table, indent=4) + "\n").encode() for p, table in tables.items()
        }
        kept = [
            _keep_copy(path) for path, content in contents.items() if path.exists() and path.read_bytes() != content
        ]
        for path, content in contents.items():
            write_atomically(path, content)
        return kept


def _require_table(path: Path) -> None:
    try:
        entries = json.loads(path.read_bytes())
        is_table = all(key == "triton_version" or (int(key), entry["BLOCK_SIZE_M"]) for key, entry in entries.items())
    except (ValueError, TypeError, KeyError, AttributeError):
        is_table = False
    if not (is_table and entries):
        raise ValueError(f"{path} is not a table of configs by batch size: mend it, move it or choose another folder")


def _keep_copy(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    copy = next(name for name in names if not name.exists())
    with copy.open("xb") as file:
        file.write(path.read_bytes())
    return copy


def find_installed(engine: Engine, layer: Layer) -> Installed:
    with Worker(_Probe(engine, layer)) as worker:
        return worker.call("installed")


def require_package(engine: Engine) -> None:
    if importlib.util.find_spec(package := engine.modules[0].partition(".")[0]) is None:
        advice = "install the workbench into the environment that serves the model"
        raise ModuleNotFoundError(f"{engine.title} is not installed here: {advice}", name=package)


class _Probe:
    """Asks the engine, in a worker process."""

    def __init__(self, engine: Engine, layer: Layer) -> None:
        self._engine, self._layer = engine, layer

    def installed(self) -> Installed:
        engine, layer = self._engine, self._layer
        try:
            version = version_of(engine.modules[0])
            code = "".join(inspect.getsource(importlib.import_module(name)) for name in engine.modules)
            paths, tables = engine.paths(layer), engine.read_present(layer)
            with engine.using(tables):
                engine.configs(layer, 1)
        except (ImportError, AttributeError, TypeError) as error:
            advice = f"This was written for {engine.title} {engine.tested_version}"
            raise ImportError(f"cannot use the installed {engine.title}'s MoE layer: {error}. {advice}") from error
        gpu: Any = torch.cuda.get_device_properties() if torch.cuda.is_available() else None
        limits = (gpu.shared_memory_per_block_optin, gpu.major >= 9) if gpu else (2**31, True)
        return Installed(engine, layer, version, hashlib.sha256(code.encode()).hexdigest(), paths, tables, *limits)

    def read(self, folder: Path) -> Tables:
        return self._engine.read(self._layer, folder)

    def choices(self, tables: Tables, sizes: Iterable[int]) -> Tables:
        with self._engine.using(tables):
            chosen: Mapping[int, dict[str, Config]] = {n: self._engine.configs(self._layer, n) for n in sizes}
        return {product: {n: configs[product] for n, configs in chosen.items()} for product in self._engine.products}
