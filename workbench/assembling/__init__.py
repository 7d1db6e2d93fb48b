"""What the compiler made of a kernel, by source line."""

from ._assemble import assembly
from ._result import Assembly

__all__ = ["Assembly", "assembly"]
