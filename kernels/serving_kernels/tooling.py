"""Everything that the workbench uses of this package beyond its public API. It may change in any release."""

from .graphs import PHASES, capture_graph, private_stream
from .moe.align import MAX_EXPERTS
from .moe.route import SCORINGS, Rule, checked_rule, max_top_k
from .runtime import arguments
from .runtime.arguments import FLOATS
from .runtime.cuda import compiler_version
from .runtime.dispatch import (
    TABLE_FORMAT,
    TABLE_VERSION,
    Backends,
    Entry,
    effective_case,
    plans,
    read_document,
    read_table,
    shipped_tables,
    table_paths,
)
from .runtime.files import explain_unwritable_cache, write_atomically
from .runtime.sizes import cdiv, span
from .runtime.target import parse_arch
from .runtime.torch_private import (
    LightDispatchMode,
    TorchDispatchMode,
    copy_each,
    import_dynamo,
    int8_product,
    remove_library,
    scaled_product,
    spin_gpu,
    version_counter,
    without_dispatch_modes,
)
from .runtime.triton import (
    Autotuned,
    Bounds,
    Diversion,
    NotInterpretable,
    OutOfBounds,
    Programs,
    autotuning,
    await_previous_kernel,
    flattened,
    kernel_line,
    launch_options,
    launches_to,
    unescaped,
    widened,
    written_function,
)
