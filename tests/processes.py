"""Run a function in several processes that form a gloo group on the loopback interface."""

import gc
import os
import socket
from datetime import timedelta

import torch
import torch.distributed as distributed


def _run_rank(rank, function, world_size, store_path, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = next(
        n for _, n in socket.if_nameindex() if n.startswith("lo")
    )
    torch.set_num_threads(1)
    # A group that outlives its destruction may abort the process at exit. PyTorch's compiler keeps
    # a reference to any group that exists at its first import, so import it before creating one.
    torch.compiler.reset()
    distributed.init_process_group(
        "gloo", f"file://{store_path}", timedelta(seconds=120), world_size=world_size, rank=rank
    )
    function(rank, world_size, *arguments)
    distributed.barrier()
    gc.collect()
    distributed.destroy_process_group()


def run_in_processes(function, world_size, directory, *arguments):
    """Call function(rank, world_size, *arguments) in each process, and propagate its errors."""
    torch.multiprocessing.spawn(
        _run_rank, (function, world_size, directory / "store", arguments), world_size
    )
