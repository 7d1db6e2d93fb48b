"""Compile the launches of one call, without running them."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from serving_kernels import runtime
from serving_kernels.runtime._target import parse_arch

from .._cases import Case, Config, parameters_of, plain
from .._inputs import TooLarge, _seeded, make_inputs
from .._machine import this_arch
from .._model_cases import cases_of
from .._op import Impl, Inputs, Op, Unsupported, resolve
from .._tensors import map_distinct, meta_tensor
from ._result import Assembly

_SMALL = 2**20


def assembly(
    target: Op | Callable[..., Any],
    /,
    *args: Any,
    config: Mapping[str, Any] | None = None,
    arch: str | None = None,
    **case: Any,
) -> Assembly:
    """The Triton IR, PTX and SASS of every kernel that a call launches, by source line. Needs no GPU.

    `target` is an implementation, or any launcher followed by its own arguments. For an implementation,
    keywords set config parameters or narrow the cases as in `check`, and the first case left is compiled.

    config: launcher arguments to use in place of the incumbent's.
    arch: such as "sm_80"; by default this GPU's, or sm_90.
    """
    if arch is None:
        arch = this_arch()
    parse_arch(arch)
    if not isinstance(config, Mapping | None):
        raise TypeError(f"config is {type(config).__name__} but must be a dict, such as {{'BLOCK': 256}}")
    config = dict(config or {})
    if isinstance(target, Op):
        target = _only_impl(target)
    if isinstance(target, Impl) and not args:
        _move_config(target, case, config)
        return assemble(target, cases_of(target.op, target.op.checks, case)[0], config, arch)
    if not callable(target) or hasattr(target, "warmup"):  # a Triton kernel is callable only from another
        raise TypeError(f"target is {target!r} but must be an implementation, or a function that launches kernels")
    with runtime.compile_only(arch) as compiled:
        target(*args, **case, **config)
    return _read(_name(target), arch, {}, config, compiled)


def assemble(impl: Impl, case: Case, config: Config, arch: str) -> Assembly:
    """`config` is laid over the incumbent for `arch`."""
    from triton.errors import TritonError

    def compile_for(inputs: Inputs) -> tuple[Config, list[runtime.Compiled]]:
        with runtime.compile_only(arch) as compiled:
            whole = impl._tuned(inputs, arch) | config
            impl.function(**inputs, **whole)
        return whole, compiled

    try:
        whole, compiled = compile_for(_meta_inputs(impl.op, case))
    except (runtime.CompileError, TritonError, Unsupported):
        raise
    except Exception:  # the op needs values or a device. Any other fault will be raised again
        compiled = None
    if compiled is None:
        whole, compiled = compile_for(make_inputs(impl.op, case))
    return _read(impl.name, arch, case, whole, compiled)


def _meta_inputs(op: Op, case: Case) -> Inputs:
    """Shapes, strides and alignment, which are all that a launch is specialised for."""
    inputs = None
    # A small case is built for real, or an `inputs` that caches its tensors would keep meta ones for later checks.
    with contextlib.suppress(TooLarge):
        inputs = make_inputs(op, case, most_elements=_SMALL)
    if inputs is None:
        with _seeded(0, torch.device("meta")), torch.device("meta"):
            inputs = op.inputs(**case)
    starts: dict[torch.UntypedStorage, int] = {}

    def on_meta(_: str, tensor: torch.Tensor) -> torch.Tensor:
        # Every meta storage starts at address 0, and a launcher would take them all to overlap.
        start = starts.setdefault(tensor.untyped_storage(), (len(starts) + 1) << 48)
        offset = start // tensor.itemsize + int(tensor.storage_offset())
        return meta_tensor(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype)

    return map_distinct(on_meta, inputs)


def _name(launcher: Callable[..., Any]) -> str:
    if isinstance(owner := getattr(launcher, "__self__", launcher), (Impl, runtime.CudaKernel)):
        return owner.name
    return getattr(launcher, "__name__", type(launcher).__name__)


def _only_impl(op: Op) -> Impl:
    first, *others = impls = resolve([op])
    if others:
        choices = ", ".join(f"{op.name}[{impl.name!r}]" for impl in impls)
        raise ValueError(f"{op.name} has {len(impls)} implementations; choose one: {choices}")
    return first


def _move_config(impl: Impl, keywords: dict[str, Any], config: Config) -> None:
    """Moves the keywords that are config parameters into `config`."""
    parameters = inspect.signature(impl.function).parameters
    not_config = {*parameters_of(impl.op.cases), *inspect.signature(impl.op.reference).parameters, "model"}
    for name in [name for name in keywords if name in impl.space or name in parameters.keys() - not_config]:
        if name in config:
            raise ValueError(f"{name} is given twice, as a keyword and in config")
        config[name] = keywords.pop(name)
    impl._require_takes(config)
    for name, value in config.items():
        if isinstance(value, (list, range)) and value not in impl.space.get(name, [value]):
            raise TypeError(f"{name} is {value!r} but must be one value; compare two configs with .diff")


def _read(name: str, arch: str, case: Case, config: Config, compiled: list[runtime.Compiled]) -> Assembly:
    from ._kernel import read_kernel

    if not compiled:
        raise ValueError(f"{name} launched no Triton kernel and no CudaKernel; torch's own kernels cannot be shown")
    read = {each: read_kernel(each) for each in dict.fromkeys(compiled)}
    kernels = tuple(
        dataclasses.replace(read[each], shared_bytes=read[each].shared_bytes + each._launch_shared_bytes)
        for each in compiled
    )
    return Assembly(name, arch, plain(case), plain(config), kernels)
