"""What every layer uses: nested tensors, the machine, graph capture, statistics and the base classes of results."""

from ._capture import capture, keep_gpu_busy, side_stream
from ._machine import DEFAULT_ARCH, Machine, this_arch, this_machine, toolkit_program, version_of
from ._memory import is_out_of_memory, says_out_of_memory
from ._progress import Progress
from ._results import Displayable, Savable, dispatch, handles, live_view
from ._rows import DataFrame, data_frame, group_by, with_parameters
from ._statistics import TIE_RATIO, Ratio, Sampler, interleaved, paired_ratio, unpaired_ratio
from ._tensors import bits, copies_on, map_distinct, map_tensors, meta_tensor, tensors_in
