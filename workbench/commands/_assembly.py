"""`wb.assembly`: show the code that a call's kernels compile to."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from serving_kernels import runtime
from serving_kernels.tooling import autotuning, parse_arch

from ..checking import TIMEOUT, Checker
from ..common import tensors_in, this_arch
from ..declaring import Case, Config, Impl, Op, chosen_config, only_impl, parameters_of
from ..disassembly import Assembly, assemble, read_assembly
from ..isolation import gpu_lock, make_worker
from ._tensors import cases_to_check, with_tensors


def assembly(
    target: Op | Callable[..., Any],
    /,
    *args: Any,
    config: Mapping[str, Any] | None = None,
    arch: str | None = None,
    **case: Any,
) -> Assembly:
    """Compile every kernel that a call launches, and show its Triton IR, PTX and SASS by source line. Needs no GPU.

    `target` is an implementation, or any launcher followed by its own arguments. For an implementation,
    keywords set config parameters or narrow the cases as in `check`, and the first case left is compiled.
    A `triton.autotune` kernel shows the config that it chooses on this GPU, or without a GPU, the first config that
    pruning leaves.

    config: launcher arguments to use in place of the incumbent's.
    arch: such as "sm_80"; by default this GPU's, or sm_90.
    tensors: for an implementation, as in `check`.
    """
    if arch is None:
        arch = this_arch()
    parse_arch(arch)
    if not isinstance(config, Mapping | None):
        raise TypeError(f"config is {type(config).__name__} but must be a dict, such as {{'BLOCK': 256}}")
    config = dict(config or {})
    if isinstance(target, Op):
        target = only_impl(target)
    if isinstance(target, Impl) and not args:
        move_config(target, case, config)
        target = only_impl(with_tensors([target], case.pop("tensors", None), case)[0])
        first_case = cases_to_check(target.op, case)[0]
        return assemble(target, first_case, config, arch, functools.partial(_autotuned, target, first_case, config))
    if isinstance(target, runtime.CudaKernel):
        raise TypeError(
            f"{target.name} needs a launch: write wb.assembly({target.name}.launch, grid, block, arguments...)"
        )
    if not callable(target) or hasattr(target, "warmup"):  # a bare Triton kernel can be called only from another kernel
        raise TypeError(f"target is {target!r} but must be an implementation, or a function that launches kernels")
    with runtime.compile_only(arch) as compiled, autotuning() as launches:
        target(*args, **case, **config)
    # Keywords such as a CUDA launch's `defines` tell two compilations apart, so a diff can name them.
    given = {name: value for name, value in (case | config).items() if name != "defines" and not tensors_in([value])}
    defines = (case | config).get("defines") or {}
    return read_assembly(_name(target), arch, {}, given | dict(defines) | chosen_config(launches), compiled)


def _autotuned(impl: Impl, case: Case, config: Config) -> Config:
    with gpu_lock(), make_worker(Checker([impl]), True) as worker:
        return worker.call("autotuned_config", impl.name, case, config, timeout=TIMEOUT)


def _name(launcher: Callable[..., Any]) -> str:
    if isinstance(owner := getattr(launcher, "__self__", launcher), (Impl, runtime.CudaKernel)):
        return owner.name
    return getattr(launcher, "__name__", type(launcher).__name__)


def move_config(impl: Impl, keywords: dict[str, Any], config: Config) -> None:
    """Move the keywords that are config parameters into `config`."""
    parameters = inspect.signature(impl.function).parameters
    not_config = {*parameters_of(impl.op.cases), *inspect.signature(impl.op.reference).parameters, "model"}
    for name in [name for name in keywords if name in impl.space or name in parameters.keys() - not_config]:
        if name in config:
            raise ValueError(f"{name} is given twice, as a keyword and in config")
        config[name] = keywords.pop(name)
    impl._check_config(config)
    for name, value in config.items():
        if isinstance(value, (list, range)) and value not in impl.space.get(name, [value]):
            raise TypeError(f"{name} is {value!r} but must be one value; wb.sweep takes several")
