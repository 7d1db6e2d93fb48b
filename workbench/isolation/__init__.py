"""Run kernels in a worker process, so that a bad one cannot crash the notebook."""

from ._compile_pool import CompilePool
from ._gpu_lock import Cancelled, cancellation, gpu_lock, raise_if_cancelled, yield_gpu_lock
from ._pickling import dumps, loads
from ._revision import Revision, repository_of
from ._settings import Settings
from ._worker import AnyWorker, Worker, WorkerKilled, WorkerLost, discard_idle_worker, make_worker
