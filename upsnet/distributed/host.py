"""Giving a rank its part of the host's cores."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def unbound() -> Iterator[None]:
    """Undo mpirun's default of tying a rank to one core or socket, which its threads and workers would all share."""
    if "OMPI_MCA_orte_bound_at_launch" not in os.environ or "OMPI_MCA_hwloc_base_binding_policy" in os.environ:
        yield
        return
    bound = os.sched_getaffinity(0)
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    try:
        yield
    finally:
        os.sched_setaffinity(0, bound)


def divide_cores(local_size: int) -> None:
    """Set this rank's number of threads, unless the user has. With a thread for every core, ranks slow each other."""
    if "OMP_NUM_THREADS" in os.environ or not hasattr(os, "sched_getaffinity"):
        return
    own = os.sched_getaffinity(0)
    shared = min(len(own | os.sched_getaffinity(os.getppid())), _container_quota())
    torch.set_num_threads(max(1, min(len(own), int(shared // local_size))))


def _container_quota() -> float:
    """How many cores' time the container may use."""
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.is_file() else ("max", "")
    return float("inf") if quota == "max" else int(quota) / int(period)
