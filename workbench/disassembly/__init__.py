"""The IR, PTX and SASS of compiled kernels, by source line."""

from ._assembly import Assembly, AssemblyDiff
from ._compile import assemble, read_assembly
from ._diff import Change, KernelDiff
from ._result import Kernel, Line, opcode
