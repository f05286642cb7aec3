"""The default engine: Horovod, over Gloo or MPI, with NCCL for GPUs."""

import ctypes
import logging
import os
import select
import socket
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from upsnet.distributed.engine import Channel, Engine, Transfer
from upsnet.distributed.failure import RankLost
from upsnet.distributed.launcher import WITHOUT_HOROVOD, Launcher
from upsnet.distributed.watchdog import SLOW_WORK_SECONDS
from upsnet.errors import InputError

log = logging.getLogger(__name__)
CLOSING_SECONDS = 1  # in an orderly shutdown, too, some connections close before others


class HorovodEngine(Engine):
    name = "Horovod"

    def __init__(self, launcher: Launcher, owns_process: bool) -> None:
        self._launcher, self._hvd = launcher, _import_horovod(launcher)
        self._links: _GlooLinks | None = None
        self._lent: dict[object, list[Tensor]] = {}  # for each transfer that has not succeeded
        self._may_restart = launcher.elastic or not owns_process
        # A script may have started Horovod itself, or may train again, and MPI cannot start twice in a process.
        self._stays_up = self._hvd.is_initialized() or (launcher.kind == "mpi" and not owns_process)
        if launcher.elastic:
            from horovod.common.elastic import notification_manager

            notification_manager.init()
            notification_manager.register_listener(self)

    def on_hosts_updated(self, *_: object) -> None:
        self.hosts_changed = True

    def connect(self) -> None:
        hvd, launcher, before = self._hvd, self._launcher, _open_descriptors()
        self.hosts_changed = False
        with _environment(_settings(launcher, self._may_restart)):
            hvd.init()
        if hvd.size() != launcher.size and not launcher.elastic:
            raise launcher.refusal(
                f"{launcher.size} processes were started, but MPI connected {hvd.size()}. "
                "Use the mpirun that Horovod was built with, or `srun --mpi=pmix`."
            )
        self.rank, self.size = hvd.rank(), hvd.size()
        self.local_rank, self.local_size = hvd.local_rank(), hvd.local_size()
        if launcher.kind == "gloo":
            self._links = _GlooLinks(_open_descriptors() - before)

    def use_gpu(self, device: torch.device) -> None:
        if not self._hvd.cuda_built():
            raise InputError(
                "Horovod was built without a CUDA toolkit, so it cannot take tensors from a GPU. "
                f"Install the toolkit and run `make horovod`, or {WITHOUT_HOROVOD}."
            )
        try:
            ctypes.CDLL("libcuda.so")
        except OSError as error:
            raise InputError(
                "Horovod opens the driver as `libcuda.so`, and this host has no library of that name. Make it a link "
                f"to `libcuda.so.1` in a folder on LD_LIBRARY_PATH, or {WITHOUT_HOROVOD}."
            ) from error
        if not self._hvd.nccl_built():
            log.warning(
                "Horovod has no NCCL, so gradients cross through the CPU, slowly. "
                "Install NCCL and run `make horovod`, or %s.",
                WITHOUT_HOROVOD,
            )

    def start_sum(self, tensor: Tensor, name: str) -> Transfer:
        return self._start(partial(self._hvd.allreduce_async_, name=name, op=self._hvd.Sum), tensor)

    def start_broadcast(self, tensor: Tensor, name: str) -> Transfer:
        return self._start(partial(self._hvd.broadcast_async_, root_rank=0, name=name), tensor)

    def start_gather(self, tensor: Tensor, channel: Channel) -> Transfer:
        # The public `allgather_async` makes its own output, which `_start` could not hold.
        gather = partial(self._hvd.mpi_ops._allgather_async, name=channel, process_set=self._hvd.global_process_set)
        return self._start(gather, tensor, tensor.new_empty(0))

    def disconnect(self) -> None:
        if not self._stays_up:
            self._hvd.shutdown()
            self._lent.clear()
        if self._links:
            self._links.close()

    def abort(self, exit_code: int, together: bool) -> None:
        if self._launcher.kind != "mpi":
            super().abort(exit_code, together)  # or Gloo would report every closed connection
            return
        if together and self.rank > 0:
            time.sleep(5)  # one abort ends all, and each prints a banner
        with suppress(ImportError):  # mpirun also ends a job when a rank exits, but srun may not
            import mpi4py

            mpi4py.rc.initialize = False  # Horovod has
            from mpi4py import MPI

            MPI.COMM_WORLD.Abort(exit_code)

    def _start(self, collective: Callable[..., int], *tensors: Tensor) -> Transfer:
        """Start a collective, and hold a view of each tensor until it has succeeded.

        When a rank dies, Horovod's thread drops its tensors under a lock, and dropping the last reference outside
        Python takes the interpreter's lock. A thread that starts a collective takes the two in the other order, so both
        would wait for ever. A view is a further such reference.
        """
        lent, key = [tensor.detach() for tensor in tensors], object()
        self._lent[key] = [tensor.view_as(tensor) for tensor in lent]
        handle = self._call(collective, *lent)

        def result() -> Tensor:
            output = self._call(self._hvd.synchronize, handle)
            self._lent.pop(key, None)
            return output

        return Transfer(partial(self._hvd.poll, handle), result)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except self._hvd.HorovodInternalError as error:
            raise RankLost from error


def _settings(launcher: Launcher, may_restart: bool) -> dict[str, str | None]:
    """Return the environment variables to start Horovod with. None stands for one that must be unset."""
    defaults = {
        "HOROVOD_STALL_CHECK_DISABLE": "1",  # it would report a stall whenever rank 0 downloads or evaluates
        "HOROVOD_GLOO_TIMEOUT_SECONDS": "120" if launcher.elastic else str(2 * SLOW_WORK_SECONDS),
    }
    if not torch.cuda.is_available():
        # Horovod's thread wakes every cycle and spins until its peers do, on cores that are busy with the model.
        defaults |= {"HOROVOD_CYCLE_TIME": "2", "OMPI_MCA_mpi_yield_when_idle": "1"}
    settings: dict[str, str | None] = {name: os.environ.get(name, value) for name, value in defaults.items()}
    # Which tensors get fused depends on timing, and the rounding on that. Our buckets are large and fixed.
    settings["HOROVOD_FUSION_THRESHOLD"] = "0"
    if may_restart:  # with this and the fusion threshold both fixed, Horovod crashes when it starts a second time
        settings["HOROVOD_CYCLE_TIME"] = None
    return settings


@contextmanager
def _environment(values: dict[str, str | None]) -> Iterator[None]:
    """Set variables for a block; None unsets one."""

    def assign(variables: dict[str, str | None]) -> None:
        for name, value in variables.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    before = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)


def _import_horovod(launcher: Launcher) -> Any:
    try:
        import horovod.torch as hvd

        has_controller = hvd.mpi_built() if launcher.kind == "mpi" else hvd.gloo_built()
    except (ImportError, OSError, AttributeError) as error:
        message = f"Horovod does not load with this torch ({error}). Run `make horovod`, or {WITHOUT_HOROVOD}."
        raise launcher.refusal(message) from error
    if not has_controller:
        raise launcher.refusal(f"Horovod was built without {launcher.kind}. Install it and run `make horovod`.")
    return hvd


def _open_descriptors() -> set[int]:
    """Return this process's sockets that C code opened. Unlike Python's own, they are inheritable."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # closed since it was listed
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and os.get_inheritable(descriptor):
                found.add(descriptor)
    return found


class _GlooLinks:
    """Watches the connected sockets among `descriptors`, so that every survivor notices when a rank dies.

    Under Gloo, a rank that meets the broken connection enters Horovod's shutdown, which is itself a collective, while
    the others still wait for it in the last one. All would stand until Gloo's timeout. So once any of a rank's
    connections is broken, a thread cuts the rest, which fails whatever the rank is waiting in.
    """

    def __init__(self, descriptors: set[int]) -> None:
        self._links = [link for link in map(_copy_if_connected, descriptors) if link]
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="gloo-links", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        for link in self._links:
            link.close()

    def _watch(self) -> None:
        broken = select.poll()
        for link in self._links:
            broken.register(link, getattr(select, "POLLRDHUP", select.POLLHUP))
        while not broken.poll(0):
            if self._closed.wait(0.25):
                return
        if not self._closed.wait(CLOSING_SECONDS):
            for link in self._links:
                with suppress(OSError):  # it is the broken one
                    link.shutdown(socket.SHUT_RDWR)


def _copy_if_connected(descriptor: int) -> socket.socket | None:
    """Duplicate a connected socket, because Gloo may close its descriptor and the number be used again."""
    link = socket.socket(fileno=os.dup(descriptor))
    try:
        link.getpeername()
    except OSError:  # it is one that listens
        link.close()
        return None
    return link
