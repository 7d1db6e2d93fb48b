"""Read a cubin with the disassembler that Triton ships."""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import triton

from ._result import opcode

_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}
# From sm_90 on, the listed shared memory of a kernel that uses any includes a kilobyte that the driver reserves.
_RESERVED_SHARED = 1024


class Instruction(NamedTuple):
    text: str
    ptx_line: int
    labels: tuple[str, ...]


class Disassembly(NamedTuple):
    instructions: list[Instruction]
    registers: int
    stack_bytes: int
    static_shared_bytes: int


def disassembled(cubin: bytes, symbol: str, capability: int) -> Disassembly:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        # Ask for PTX lines: the cubin's source lines lack inlined calls in Triton 3.6 and misplace loads in 3.9.
        listing = _output(triton.knobs.nvidia.nvdisasm.path, "--print-code", "--print-line-info-ptx", file.name)
        usage = _output(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name)
    used = re.search(rf"Function {re.escape(symbol)}:\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", usage)
    if used is None:
        raise RuntimeError(f"cuobjdump gave no resources for {symbol}:\n{usage}")
    registers, stack, shared = map(int, used.groups())
    if capability >= 90 and shared >= _RESERVED_SHARED:
        shared -= _RESERVED_SHARED
    code = listing.partition(f"\n.text.{symbol}:\n")[2].partition("\n//-----")[0]
    return Disassembly(_instructions(code), registers, stack, shared)


def _output(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RuntimeError(f"Triton's disassembler cannot read this kernel: {done.stderr.strip()}")
    return done.stdout


def _instructions(code: str) -> list[Instruction]:
    found: list[Instruction] = []
    labels: list[str] = []
    ptx_line = 0
    for line in code.splitlines():
        if location := re.match(r'\s*//## File ".*", line (\d+)', line):
            ptx_line = int(location[1])
        elif label := re.fullmatch(r"(\S+):", line):
            labels.append(label[1])
            if label[1].startswith("$"):  # a subroutine; those that the compiler adds have no source lines
                ptx_line = 0
        elif instruction := re.match(r"\s*/\*[0-9a-f]+\*/(.*);", line):
            found.append(Instruction(" ".join(instruction[1].split()), ptx_line, tuple(labels)))
            labels = []
    # A kernel is padded with a branch to itself and NOPs, which never run.
    while found and (found[-1].text == "NOP" or any(found[-1].text == f"BRA `({at})" for at in found[-1].labels)):
        found.pop()
    return found


def by_width(instructions: Iterable[str], *kinds: str) -> dict[int, int]:
    """Count the instructions of these kinds by the bytes that they move per thread, widest first."""
    widths: Counter[int] = Counter()
    for instruction in instructions:
        kind, *modifiers = opcode(instruction).split(".")
        if kind in kinds and not instruction.startswith("@!PT "):  # that predicate is never true
            widths[next((_WIDTHS[each] for each in modifiers if each in _WIDTHS), 4)] += 1
    return dict(sorted(widths.items(), reverse=True))
