"""Choosing a rank's device and cores, and refusing a GPU that would not work or that another rank has too."""

import ctypes
import importlib.util
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from upsnet.errors import InputError

ON_THE_CPU = "To run on the CPU instead, hide the GPUs: put `CUDA_VISIBLE_DEVICES=` before the command."
_NO_GPU = (34, 100)  # what the driver's cuInit returns when it is only a stub, and when it finds no card
_OLDEST_CARD_OF_CUDA_13 = (7, 5)


class Driver(NamedTuple):
    cuda: tuple[int, int]  # the newest version that it runs
    error: int  # of cuInit


class Placement(NamedTuple):
    """Where a rank computes."""

    host: str
    gpu: str | None  # its UUID, which is the same however the cards are numbered

    @classmethod
    def of(cls, device: torch.device) -> "Placement":
        uuid = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        return cls(socket.gethostname(), uuid)


def choose_device(local_rank: int = 0, local_size: int = 1, asked: str | None = None) -> torch.device:
    """Return the device that was asked for, or else this rank's GPU, or the CPU on a host that has none."""
    if asked is not None and asked.partition(":")[0] == "cpu":
        return torch.device("cpu")
    if problem := _unseen_gpu():
        raise InputError(problem)
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [f"cuda:{index}" for index in range(visible)]
    if asked is not None and asked not in gpus and not (gpus and asked == "cuda"):
        raise InputError(f"There is no device `{asked}` here. Choose from: {', '.join(['cpu', *gpus])}.")
    if not gpus:
        return torch.device("cpu")
    shown_its_own = visible == 1 and "CUDA_VISIBLE_DEVICES" in os.environ  # as a scheduler may arrange
    if visible < local_size and not shown_its_own:
        raise InputError(
            f"{local_size} ranks were started on a host with {visible} GPU(s). Start one rank for each GPU, and name "
            f"any other hosts, as in `horovodrun -np 16 -H first:8,second:8`. {ON_THE_CPU}"
        )
    device = torch.device(asked if asked in gpus else gpus[local_rank % visible])
    if problem := _failing_gpu(device):
        raise InputError(problem)
    return device


def unusable_gpu() -> str | None:
    """Say why torch cannot use one of this host's GPUs, and what to do. Return None if there is no such GPU."""
    if not torch.cuda.is_available():
        return _unseen_gpu()
    problems = (_failing_gpu(torch.device("cuda", index)) for index in range(torch.cuda.device_count()))
    return next(filter(None, problems), None)


def check_placements(placements: Sequence[Placement]) -> None:
    """Refuse a job in which only some ranks have a GPU, or two have the same."""
    first_on: dict[str | None, int] = {}
    for rank, (host, gpu) in enumerate(placements):
        if (other := first_on.setdefault(gpu, rank)) != rank and gpu is not None:
            raise InputError(
                f"Ranks {other} and {rank} share the GPU {gpu} on {host}, which NCCL does not allow. "
                "Start one rank for each GPU, and let `CUDA_VISIBLE_DEVICES` list them all."
            )
    if None in first_on and len(first_on) > 1:
        rank = first_on[None]
        raise InputError(
            f"Rank {rank} has no GPU on {placements[rank].host}, and other ranks have. "
            "Run `upsnet doctor` on that host, and check its `CUDA_VISIBLE_DEVICES`."
        )


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process has held: in tensors on a GPU, or resident on the CPU. Windows gets 0."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if importlib.util.find_spec("resource") is None:
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def unbound() -> Iterator[None]:
    """Undo mpirun's default of tying a rank to one core or socket, which its threads and workers would all share."""
    is_bound = "OMPI_MCA_orte_bound_at_launch" in os.environ and hasattr(os, "sched_getaffinity")
    if not is_bound or "OMPI_MCA_hwloc_base_binding_policy" in os.environ:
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
    """Return how many cores' worth of time the container may use."""
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text("ascii").split() if limit.is_file() else ("max", "")
    return float("inf") if quota == "max" else int(quota) / int(period)


def _unseen_gpu() -> str | None:
    """Return the message for a card that the driver has and torch does not see, if there is one."""
    if torch.cuda.is_available() or (driver := _ask_driver()) is None:
        return None
    if torch.version.cuda is None:
        cause, remedy = "it is built for the CPU alone", _install(_build_for(driver.cuda))
    elif int(torch.version.cuda.partition(".")[0]) > driver.cuda[0]:
        cause = f"it needs CUDA {torch.version.cuda}, and the driver runs {driver.cuda[0]}.{driver.cuda[1]} at most"
        remedy = f"{_install(_build_for(driver.cuda))} A newer driver also serves."
    else:
        cause, remedy = f"CUDA does not start (error {driver.error})", "Check the driver with `nvidia-smi`."
    host = socket.gethostname()
    return f"{host} has a GPU that torch {torch.__version__} cannot use: {cause}. {remedy} {ON_THE_CPU}"


def _failing_gpu(device: torch.device) -> str | None:
    """Return the message for a card that torch sees but cannot run a kernel on, or None if it works."""
    try:
        _run_a_kernel(device)
    except RuntimeError as error:
        cause, card = str(error).partition("\n")[0], torch.cuda.get_device_capability(device)
        remedy = "Check the card with `nvidia-smi`."
        if "no kernel image" in cause:
            remedy = _install("cu126" if card < _OLDEST_CARD_OF_CUDA_13 else "newest CUDA")
        gpu = f"{torch.cuda.get_device_name(device)} (sm_{card[0]}{card[1]}) on {socket.gethostname()}"
        return f"Torch {torch.__version__} cannot use the {gpu}: {cause}. {remedy} {ON_THE_CPU}"
    return None


def _run_a_kernel(device: torch.device) -> None:
    torch.ones(2, device=device).sum().item()


def _ask_driver() -> Driver | None:
    """Query NVIDIA's driver. Return None if it is not installed or has no card for this process."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    error = library.cuInit(0)
    return None if error in _NO_GPU else Driver((version.value // 1000, version.value % 1000 // 10), error)


def _build_for(cuda: tuple[int, int]) -> str:
    return "cu126" if cuda[0] < 13 else "cu130"


def _install(build: str) -> str:
    return f"Install the {build} build of torch and torchvision, as pytorch.org shows, and run `make` again."
