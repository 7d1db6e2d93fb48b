"""Decide whether an implementation computes what its reference does."""

from ._comparison import assert_close
from ._mismatch import Mismatch
from ._report import CheckReport

__all__ = ["CheckReport", "Mismatch", "assert_close"]
