"""Compile the launches of one call, without running them."""

import dataclasses

from triton.errors import TritonError

from serving_kernels import runtime

from ..declaring import Case, Config, Impl, Inputs, Unsupported, make_inputs, meta_inputs, plain
from ._assembly import Assembly
from ._kernel import read_kernel


def assemble(impl: Impl, case: Case, config: Config, arch: str) -> Assembly:
    """Compile the implementation for a case. `config` overrides the incumbent for `arch`."""

    def compile_for(inputs: Inputs) -> tuple[Config, list[runtime.Compiled]]:
        with runtime.compile_only(arch) as compiled:
            full_config = impl._tuned(inputs, arch) | config
            impl.function(**inputs, **full_config)
        return full_config, compiled

    try:
        full_config, compiled = compile_for(meta_inputs(impl.op, case))
    except (runtime.CompileError, TritonError, Unsupported):
        raise
    except Exception:  # the op may need real values or a device; any other error is raised again below
        compiled = None
    if compiled is None:
        full_config, compiled = compile_for(make_inputs(impl.op, case))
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
