"""Run kernels in another process, so that a bad one cannot take the notebook down."""

from ._compile_pool import CompilePool
from ._pickling import dumps
from ._turns import Cancelled, cancellation, give_way, gpu_turn
from ._worker import InProcess, Worker, WorkerLost
