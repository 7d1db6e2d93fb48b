"""Print, as JSON, what one part of a built-in op does on every recorded case and config. Needs no GPU.

Two revisions that print the same make the same launches of the same machine code. `scripts.stamps` compares them.
The arguments are the op and the part: an implementation's name, or "inputs". Without arguments it prints the hashes of
the ops whose tables and results match their source.
"""

import contextlib
import hashlib
import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from elftools.elf.elffile import ELFFile
from triton.runtime.jit import JITFunction

import workbench as wb
from scripts._recordings import ARCH, matches, measured_calls, part_hash, parts
from serving_kernels.runtime import CudaKernel, compile_only
from serving_kernels.tooling import TorchDispatchMode
from workbench.common import map_tensors, tensors_in
from workbench.declaring import TooLarge, fingerprint, label, make_inputs, meta_inputs, narrowed

# Instructions, constants, shared memory and launch attributes. The rest of a cubin is names and line numbers.
_MACHINE_CODE = re.compile(r"\.(text|nv\.(constant\d+|shared|global|info))")


def machine_code(cubin: bytes) -> str:
    sections = [
        (kind[0], section["sh_size"], hashlib.sha256(section.data()).hexdigest())
        for section in ELFFile(io.BytesIO(cubin)).iter_sections()
        if (kind := _MACHINE_CODE.match(section.name))
    ]
    return fingerprint(sorted(sections))


class _Log(TorchDispatchMode):
    """The torch ops and kernel launches of one call. Buffers are numbered in the order in which they appear."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[str] = []
        self._buffers: dict[torch.UntypedStorage, int] = {}

    def add(self, *values: Any) -> None:
        def described(_: str, tensor: torch.Tensor) -> tuple[Any, ...]:
            buffer = self._buffers.setdefault(tensor.untyped_storage(), len(self._buffers))
            return buffer, tensor.storage_offset(), tensor.dtype, tuple(tensor.shape), tensor.stride()

        self.events.append(fingerprint(map_tensors(described, values)))

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            self.add(func.name(), args, kwargs)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _logging_launches(log: _Log) -> Iterator[None]:
    """Macros and constexprs are not logged: they are in the machine code, and their names do not matter."""
    with compile_only(ARCH) as compiled:
        launch_cuda, launch_triton = CudaKernel.launch, JITFunction.run

        def cuda(kernel: CudaKernel, *args: Any, defines: Any = None, **options: Any) -> None:
            launch_cuda(kernel, *args, defines=defines, **options)
            log.add(machine_code(compiled[-1].cubin), args, sorted(options.items()))

        def triton(kernel: Any, *args: Any, grid: Any, **keywords: Any) -> None:
            launch_triton(kernel, *args, grid=grid, **keywords)
            values = dict(zip(kernel.arg_names, args, strict=False)) | keywords
            passed = [values.get(each.name, each.default) for each in kernel.params if not each.is_constexpr]
            options = sorted(item for item in keywords.items() if item[0] not in kernel.arg_names)
            log.add(machine_code(compiled[-1].cubin), grid(values) if callable(grid) else grid, passed, options)

        with mock.patch.object(CudaKernel, "launch", cuda), mock.patch.object(JITFunction, "run", triton):
            yield


def launches(launcher: Callable[..., Any], inputs: dict[str, Any], config: dict[str, Any]) -> str:
    """A hash of all that the call would make a GPU do, and of what it returns."""
    log = _Log()
    log.add(*tensors_in(inputs).values())
    with _logging_launches(log), log:
        log.add(launcher(**inputs, **config))
    return fingerprint(log.events)


def _data(op: wb.Op, case: dict[str, Any]) -> str:
    """A hash of a case's inputs: of their values if they are small enough, and otherwise of their layouts."""
    log = _Log()
    log.add(meta_inputs(op, case))
    with contextlib.suppress(TooLarge):
        log.events.append(fingerprint(make_inputs(op, case, max_elements=2**24)))
    return fingerprint(log.events)


def describe(op: wb.Op, part: str) -> dict[str, str]:
    described = {}
    for recorded_case, configs in measured_calls(op, part):
        case = narrowed(op.cases, op.checks, recorded_case)[0]
        if part == "inputs":
            described[label(case)] = _data(op, case)
            continue
        inputs = meta_inputs(op, case)
        for config in configs:
            described[label(case | config)] = launches(op[part].function, inputs, config)
    return described


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(describe(wb.ops[sys.argv[1]], sys.argv[2])))
    else:
        matching = filter(matches, wb.ops.values())
        print(json.dumps({op.name: {part: part_hash(op, part) for part in parts(op)} for op in matching}))
