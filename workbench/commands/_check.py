"""`wb.check`: compare implementations with their reference."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch

from ..checking import Checker, CheckReport, load_tensors, require_sanitizer, run_check, run_sanitizer
from ..common import tensors_in
from ..declaring import Config, Impl, Op, resolve
from ..isolation import gpu_lock
from ..recorded_calls import holds_calls
from ..views import progress_bar
from ._assembly import move_config
from ._tensors import Tensors, cases_to_check, with_tensors


def check(
    *targets: Op | Impl,
    config: Mapping[str, Any] | None = None,
    tensors: Tensors = None,
    thorough: bool = True,
    sanitize: bool | str = False,
    isolate: bool | None = None,
    **case: Any,
) -> CheckReport:
    """Compare implementations with their reference, and raise `Mismatch` at the first wrong result.

    An op stands for all of its own implementations. Other keywords set config parameters or narrow the cases.

    model: a name in `models`, a config.json or its folder, or a list of them. Each sets those of `experts`,
        `top_k`, `hidden`, `intermediate` and `vocab` that the cases have and no keyword gives, and a built-in
        op's router.
    config: launcher arguments to use in place of the incumbent's.
    tensors: the result of `record_calls`, or the file that it saved, whose samples replace the cases. Or any other
        safetensors file, whose tensors replace the same-named arguments of the first case.
    thorough: False leaves out the other layouts and autotune configs, the side stream and the graph replay.
    sanitize: True, or the name of a tool, to also run the cases under compute-sanitizer.
    isolate: whether to run in a worker process. The default is True on a GPU and False on a CPU.
    """
    impls = resolve(targets)
    config = _with_config_keywords(impls, config, case)
    saved = None
    if isinstance(tensors, (str, os.PathLike)) and not holds_calls(tensors := os.path.expanduser(tensors)):
        saved = load_tensors(tensors)
    else:
        impls = resolve(with_tensors(targets, tensors, case))
    op = impls[0].op
    for impl in impls:
        impl._check_config(config)
    cases, notes = cases_to_check(op, case), []
    if saved:
        cases = cases[:1]
        generated = [name for name in tensors_in(Checker(impls, saved).inputs(cases[0])) if name not in saved]
        notes.append(f"Saved tensors: {', '.join(saved)}. Generated: {', '.join(generated) or 'none'}.")
    tool = "memcheck" if sanitize is True else sanitize
    if tool:
        require_sanitizer(tool)
    isolate = torch.cuda.is_available() if isolate is None else isolate
    with gpu_lock(), progress_bar(f"checking {op.name}") as progress:
        report = run_check(
            impls, cases, config, progress, isolate=isolate, thorough=thorough, saved=saved, advise=thorough
        )
    if tool:
        with gpu_lock():
            run_sanitizer(Checker(impls, saved), cases, config, tool)
        notes.append(f"compute-sanitizer ({tool}) found nothing.")
    return dataclasses.replace(report, notes=[*report.notes, *notes])


def _with_config_keywords(impls: list[Impl], config: Mapping[str, Any] | None, keywords: dict[str, Any]) -> Config:
    """Return `config` with the keywords that are config parameters, which are taken out of `keywords`."""
    if not isinstance(config, Mapping | None):
        raise TypeError(f"config is {type(config).__name__} but must be a dict, such as {{'BLOCK': 256}}")
    given: Config = dict(config or {})
    moved: Config = {}
    for impl in impls:
        move_config(impl, keywords, moved)
    if twice := given.keys() & moved.keys():
        raise ValueError(f"{min(twice)} is given twice, as a keyword and in config")
    return given | moved
