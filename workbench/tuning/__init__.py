"""Search a launcher's configs for the fastest right one, and keep the tables that ship them."""

from ._audit import Audit
from ._result import Sweep, SweepFailed

__all__ = ["Audit", "Sweep", "SweepFailed"]
