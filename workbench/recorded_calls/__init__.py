"""Record the calls that a running model makes, save them, and turn them into an op's cases."""

from ._calls import Calls, Signature
from ._cases import declared_case, each_sample, is_recorded, on_calls
from ._file import holds_calls
from ._record import record_calls
from ._substitution import with_saved
from ._values import described, not_recorded
