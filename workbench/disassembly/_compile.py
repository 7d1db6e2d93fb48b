"""Compile the launches of one call, without running them."""

import dataclasses
from collections.abc import Callable

import torch
from triton.errors import TritonError

from serving_kernels import runtime

from ..common import this_arch
from ..declaring import (
    Case,
    Config,
    Impl,
    Inputs,
    Unsupported,
    ZeroedAllocations,
    chosen_config,
    make_inputs,
    meta_inputs,
    plain,
    preferring,
)
from ._assembly import Assembly
from ._kernel import read_kernel


def assemble(impl: Impl, case: Case, config: Config, arch: str, autotune: Callable[[], Config]) -> Assembly:
    """Compile the implementation for a case. `config` overrides the incumbent for `arch`.

    `autotune` finds out what its `triton.autotune` kernels choose on this GPU. For any other GPU, they compile the
    first config that pruning leaves.
    """

    def compile_for(inputs: Inputs, chosen: Config | None = None) -> tuple[Config, list[runtime.Compiled]]:
        with runtime.compile_only(arch) as compiled, preferring(chosen or {}) as launches:
            full_config = impl._tuned(inputs, arch) | config
            impl.function(**inputs, **full_config)
        has_choice = chosen is None and any(each.configs[1:] for each in launches)
        if has_choice and torch.cuda.is_available() and arch == this_arch():
            return compile_for(inputs, autotune())
        return full_config | chosen_config(launches), compiled

    try:
        full_config, compiled = compile_for(meta_inputs(impl.op, case))
    except (runtime.CompileError, TritonError, Unsupported):
        raise
    except Exception:  # the op may need real values or a device; any other error is raised again below
        compiled = None
    if compiled is None:
        inputs = make_inputs(impl.op, case)
        with ZeroedAllocations():
            full_config, compiled = compile_for(inputs)
    return read_assembly(impl.name, arch, case, full_config, compiled)


def read_assembly(name: str, arch: str, case: Case, config: Config, compiled: list[runtime.Compiled]) -> Assembly:
    if not compiled:
        raise ValueError(f"{name} launched no Triton kernel and no CudaKernel; torch's own kernels cannot be shown")
    read = {each: read_kernel(each) for each in dict.fromkeys(compiled)}
    kernels = tuple(
        dataclasses.replace(read[each], shared_bytes=read[each].shared_bytes + each._launch_shared_bytes)
        for each in compiled
    )
    return Assembly(name, arch, plain(case), plain(config), kernels)
