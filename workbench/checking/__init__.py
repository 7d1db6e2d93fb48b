"""Decide whether an implementation computes what its reference does."""

from ._check import TIMEOUT, check_case, compile_ahead, run_check, small_cases_in
from ._checker import Checker
from ._comparison import assert_close
from ._expectation import Expectation
from ._frequencies import FALSE_ALARM_RATE
from ._layouts import LAYOUT_ADVICE, OTHER_LAYOUTS
from ._mismatch import Mismatch
from ._report import CheckReport, Outcome
from ._sanitizer import find_sanitizer, require_sanitizer, run_sanitizer
from ._saved import load_tensors
