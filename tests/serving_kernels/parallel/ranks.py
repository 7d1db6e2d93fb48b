"""Run a function in several real processes, which form a gloo group."""

import datetime
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing


def _join(rank, ranks, store, function, args):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks, timeout=timeout)
    function(rank, *args)
    dist.destroy_process_group()


def on_ranks(ranks, function, *args):
    """Call `function(rank, *args)` in each process. An exception in any of them fails the test."""
    # Without a GPU, the tests' fork server has already imported torch.
    method = "spawn" if torch.cuda.is_available() else "forkserver"
    with tempfile.TemporaryDirectory() as folder:
        arguments = ranks, f"{folder}/store", function, args
        torch.multiprocessing.start_processes(_join, arguments, ranks, start_method=method)
