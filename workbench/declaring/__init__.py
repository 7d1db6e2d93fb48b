"""Ops and their implementations, cases, inputs and source hashes."""

from ._adopt import adopted_impl, adopted_op
from ._autotuned import chosen_config, preferring
from ._cases import Case, Config, completed, distinct, grid, label, narrowed, parameters_of, plain, values_of
from ._hashes import (
    STAMPS,
    exact_fingerprint,
    fingerprint,
    is_source_of,
    literal_fingerprint,
    loaded_code,
    producer_of,
    restamped,
    source_of,
    specification_of,
    timed_source,
)
from ._inputs import (
    MarkedAllocations,
    TooLarge,
    ZeroedAllocations,
    device,
    make_inputs,
    marker_value,
    meta_inputs,
    seeded,
    small_cases,
)
from ._op import Impl, Inputs, Op, Unsupported, compiled_afresh, only_impl, op, resolve, with_space
from ._op_folders import DECLARATION, find_op_folder, load_op_folder, op_folder_of, shadowed_module
from ._origins import is_installed, source_text
from ._step_hashes import portable_fingerprint
