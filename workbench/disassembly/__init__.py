"""What the compiler made of a kernel, by source line."""

from ._assemble import assemble, read_assembly
from ._assembly import Assembly, AssemblyDiff
from ._diff import Change, KernelDiff
from ._result import Kernel, Line
