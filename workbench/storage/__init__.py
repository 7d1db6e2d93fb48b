"""Results on disk: the files that users save, and the recordings that are shown without a GPU."""

from ._files import load, save
from ._recorded import (
    record,
    record_comparison,
    record_profile,
    recorded_bench,
    recorded_comparison,
    recorded_profile,
    recorded_sweep,
    recorded_trials,
)
