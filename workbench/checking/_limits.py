"""What compiling a launch shows without a GPU: whether it could start, and whether its offsets could overflow."""

import re
from collections.abc import Iterator, Sequence

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from serving_kernels.runtime import Compiled

# `triton.autotune` passes over a config that raises one of these.
CANNOT_LAUNCH = (OutOfResources, CompileTimeAssertionFailure, PTXASError)

_MAX_SHARED_BYTES = {"sm_90": 232_448}  # per block, for the architectures that are compiled for without a GPU
_MAX_THREADS = 1024
_DEFINITION = re.compile(r'\s*(%[\w-]+)(?::\d+)? = "?([\w.]+)"? ?(.*?)(?: loc\((.*)\))?$')


def require_launchable(compiled: Sequence[Compiled]) -> None:
    """Raises what the launch would on a GPU."""
    for kernel in compiled:
        if kernel._launch_shared_bytes > (limit := _MAX_SHARED_BYTES[kernel.arch]):
            raise OutOfResources(kernel._launch_shared_bytes, limit, "shared memory")
        if kernel._threads > _MAX_THREADS:
            raise OutOfResources(kernel._threads, _MAX_THREADS, "threads")


def overflow_notes(compiled: Sequence[Compiled]) -> Iterator[str]:
    for kernel in dict.fromkeys(compiled):
        if kernel._threads and kernel._listing and (tensor := _narrow_offset(kernel._listing().ttir)):
            yield (
                f"{kernel.name} multiplies an int32 index by a stride to address {tensor}, which overflows once that "
                "tensor passes 2^31 elements. If it can, convert the index with .to(tl.int64) first."
            )


def _narrow_offset(ir: str) -> str | None:
    """The pointer argument that a 32-bit product is added to, if one factor is an index that no tile size bounds.

    Such an index was loaded from memory, or is a program id that is multiplied by an argument.
    """
    arguments = re.findall(
        r"(%[\w-]+): (!tt\.ptr|i32)", next((n for n in ir.splitlines() if "tt.func public" in n), "")
    )
    pointers = {name: name[1:] for name, kind in arguments if kind != "i32"}
    kinds = {name: {"argument"} for name, kind in arguments if kind == "i32"}
    for match in filter(None, map(_DEFINITION.match, ir.splitlines())):
        name, operation, rest = match[1], match[2], match[3]
        operands = re.findall(r"%[\w-]+", rest)
        found = [kinds.get(operand, set()) for operand in operands]
        is_int32 = re.search(r"(?:[ x<])i32>?$", rest) is not None
        kinds[name] = set()  # a name can be used again in another region
        if operation == "tt.addptr" and operands[0] in pointers and "product" in found[1]:
            return pointers[operands[0]]
        if operation in ("tt.addptr", "tt.splat", "tt.broadcast", "tt.expand_dims") and operands[0] in pointers:
            pointers[name] = pointers[operands[0]]
        elif operation == "tt.load":
            kinds[name] = {"loaded"} if re.search(r"!tt\.ptr<[iu](8|16|32)>", rest) else set()
        elif operation == "tt.get_program_id":
            kinds[name] = {"program"}
        elif is_int32 and operation not in ("arith.remsi", "arith.andi"):
            kinds[name] = set().union(*found)
            if operation == "arith.muli" and (
                "loaded" in kinds[name] or ({"argument"} in found and "program" in kinds[name])
            ):
                kinds[name].add("product")
    return None
