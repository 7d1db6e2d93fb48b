"""An op whose configs misbehave on request, and whose times are looked up rather than measured."""

import os
import signal
import time

import torch

import workbench as wb
from workbench.declaring import distinct
from workbench.tuning._local_search import LocalSearch
from workbench.tuning._space import Space


def inputs(n, dtype=torch.float32):
    return {"x": torch.randn(n, 96, dtype=dtype), "out": torch.empty(n, 96, dtype=dtype)}


def doubling(modes, sizes=(1,), checks=()):
    """The first of `modes` is the incumbent. A mode that is not a fault's name works."""

    @wb.op(inputs=inputs, writes=["out"], cases=wb.grid(n=list(sizes)), checks=checks)
    def double(x, out):
        out.copy_(2 * x)

    @double.impl(mode=list(modes))
    def moody(x, out, *, mode=modes[0]):
        if mode == "aborts":
            os.abort()
        if mode == "hangs":
            time.sleep(600)
        if mode == "raises":
            raise ZeroDivisionError("no luck")
        if mode == "needs room":
            raise torch.OutOfMemoryError("the GPU is full")
        if mode == "driver needs room":
            raise RuntimeError("CUDA error: out of memory")
        if mode == "our driver call needs room":
            raise RuntimeError("cuModuleLoadData failed: CUDA_ERROR_OUT_OF_MEMORY")
        if mode == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if mode == "writes nothing" or (mode == "fails at 7" and len(x) == 7):
            return
        if mode == "ignores strides":
            x = x.as_strided(x.shape, (96, 1))
        columns = 64 if mode == "stops short" else None
        out[:, :columns] = 2 * x[:, :columns]

    return moody


def looked_up(times):
    """`times` maps a mode to microseconds, or to a dict of them by size."""

    def timer(run, config):
        us = times[config["mode"]]
        return us[len(run.keywords["x"])] if isinstance(us, dict) else us

    return timer


def winners(sweep):
    return [trial.config["mode"] for trial in sweep.best]


def replayed(impl, time_of, incumbent=None, **case):
    """The times of all that a local search tries, in order, without a worker."""
    space = Space(impl, case, incumbent or impl.defaults, None)
    local, times, batch = LocalSearch(space), {}, distinct([space.incumbent, space.defaults])
    while batch:
        for config in batch:
            key = tuple(config.items())
            assert key not in times
            times[key] = time_of(config)
            local.add(config, times[key])
        batch = local.next_batch()
    return times
