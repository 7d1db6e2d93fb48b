"""Triton kernels: interpret them on a CPU, compile them without a GPU, and share helpers. This imports Triton."""

from ._arithmetic import widened
from ._autotune import Autotuned
from ._bounds import Bounds, OutOfBounds
from ._interpreter import Programs, flattened, is_on_cpu, kernel_line, written_function
from ._key_kernels import LOWEST, NEVER, from_key, to_key
from ._launch_kernels import await_previous_kernel, launch_options
from ._libdevice import NotInterpretable
from ._offline import compile_launch, unescaped
from ._recording import recording_launches
from ._redirect import Diversion, autotuning, launches_to
