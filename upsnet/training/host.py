"""Fitting a rank to its machine: its device and its cores."""

import os
from pathlib import Path

import torch

from upsnet.errors import InputError


def take_device(local_rank: int, local_size: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    shown_its_own = visible == 1 and "CUDA_VISIBLE_DEVICES" in os.environ  # as a scheduler may arrange
    if visible < local_size and not shown_its_own:
        raise InputError(
            f"{local_size} ranks were started on a host with {visible} GPU(s). Start one rank for each GPU, "
            "or hide the GPUs with `CUDA_VISIBLE_DEVICES=` to train on the CPU."
        )
    device = torch.device("cuda", local_rank % visible)
    torch.cuda.set_device(device)
    return device


def undo_default_binding() -> None:
    """Unasked, mpirun ties each rank to a core or a socket, which its threads and workers would have to share."""
    if "OMPI_MCA_orte_bound_at_launch" in os.environ and "OMPI_MCA_hwloc_base_binding_policy" not in os.environ:
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))


def share_cores(local_size: int) -> None:
    """Left alone, every rank starts a thread for every core, and they spend their time waiting for each other."""
    if "OMP_NUM_THREADS" in os.environ or not hasattr(os, "sched_getaffinity"):
        return
    own = os.sched_getaffinity(0)
    shared = min(len(own | os.sched_getaffinity(os.getppid())), _container_quota())
    torch.set_num_threads(max(1, min(len(own), int(shared // local_size))))


def _container_quota() -> float:
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.is_file() else ("max", "")
    return float("inf") if quota == "max" else int(quota) / int(period)


def make_cpu_repeatable() -> None:
    """Otherwise threads add up the gradient of an indexing in any order, and no resume would be exact."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
