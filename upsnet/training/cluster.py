"""The ranks of a job, behind one interface for a lone process and for Horovod. Nothing else imports Horovod."""

import io
import logging
import os
import pickle
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from upsnet.console import console
from upsnet.errors import DivergedError, InputError, UpsnetError
from upsnet.operators.layout import in_memory_order
from upsnet.training import host
from upsnet.training.failure import Failure, describe, with_remedy
from upsnet.training.launcher import Launcher
from upsnet.training.pulse import Pulse, RankLost
from upsnet.training.watchdog import SLOW_WORK_SECONDS, Watchdog

log = logging.getLogger(__name__)
T = TypeVar("T")


class Cluster:
    """A lone process. Every rank of a larger cluster must make the same calls."""

    rank, size, local_rank, local_size = 0, 1, 0, 1
    elastic = False
    hosts_changed = False  # on rank 0: the elastic driver has other hosts to offer

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog = watchdog
        self.device = host.take_device(self.local_rank, self.local_size)

    def allgather(self, value: T) -> list[T]:
        self.watchdog.renew()
        return [value]

    def from_first(self, value: T) -> T:
        """Rank 0's value."""
        return self.allgather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with rank 0's."""

    def start_sum(self, tensor: Tensor, name: str) -> None:
        """Start to sum a contiguous tensor over the ranks, in place."""

    def finish_sums(self) -> None:
        """Wait for all sums that were started."""

    def through_resizes(self, work: Callable[[], None]) -> None:
        """Run `work`; in an elastic job, run it again whenever ranks have come or gone."""
        work()


class HorovodCluster(Cluster):
    def __init__(self, watchdog: Watchdog, launcher: Launcher) -> None:
        self.watchdog, self.elastic, self._launcher = watchdog, launcher.elastic, launcher
        watchdog.rank = launcher.rank
        _configure_horovod(launcher)
        self._hvd = _import_horovod(launcher)
        if self.elastic:
            from horovod.common.elastic import notification_manager

            notification_manager.init()
            notification_manager.register_listener(self)
        self._connect()

    def _connect(self) -> None:
        hvd = self._hvd
        self.watchdog.note("joining the other ranks", slow=True)
        hvd.init()
        if hvd.size() != self._launcher.size and not self.elastic:
            raise self._launcher.refusal(
                f"{self._launcher.size} processes were started, but MPI connected {hvd.size()}. "
                "Use the mpirun that Horovod was built with, or `srun --mpi=pmix`."
            )
        self.rank, self.size = hvd.rank(), hvd.size()
        self.local_rank, self.local_size = hvd.local_rank(), hvd.local_size()
        self.watchdog.rank = self.rank
        self._sums: list[int] = []
        self._leaving = threading.Event()
        self.pulse = Pulse(self.rank, self._gather_states, self.abort)
        # The ranks all say the same things, and those of one host meet the same problems.
        console.quiet = self.rank > 0
        logging.disable(logging.NOTSET if self.rank == 0 else logging.WARNING if self.local_rank else logging.INFO)

    def settle(self) -> None:
        """Take this rank's share of its host."""
        self.device = host.take_device(self.local_rank, self.local_size)
        host.share_cores(self.local_size)
        if self.device.type == "cuda" and not self._hvd.nccl_built():
            log.warning(
                "Horovod has no NCCL, so gradients cross through the CPU, slowly. Run `make horovod` with nvcc."
            )
        if self.device.type == "cuda" and self.local_size > 1 and shutil.disk_usage("/dev/shm").free < 1 << 30:
            log.warning("/dev/shm has under 1 GB free, which NCCL may need. Raise it (Docker: `--shm-size=8g`).")

    def allgather(self, value: T) -> list[T]:
        values = self._gather(value, "objects", self._wait)
        self.watchdog.renew()
        return values

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        views = map(in_memory_order, tensors)
        with self._connected():
            for handle in [self._hvd.broadcast_async_(view, 0, f"state.{i}") for i, view in enumerate(views)]:
                self._wait(handle)

    def start_sum(self, tensor: Tensor, name: str) -> None:
        with self._connected():
            self._sums.append(self._hvd.allreduce_async_(tensor, name=name, op=self._hvd.Sum))

    def finish_sums(self) -> None:
        with self._connected():
            while self._sums:
                self._wait(self._sums.pop(0))

    def through_resizes(self, work: Callable[[], None]) -> None:
        while True:
            try:
                return work()
            except RankLost:
                if not self.elastic:
                    raise
            self.hosts_changed = False
            self._leaving.set()
            self.pulse.join()
            self._hvd.shutdown()
            self._connect()
            self.settle()

    def on_hosts_updated(self, *_: object) -> None:
        self.hosts_changed = True

    def fail(self, error: BaseException) -> NoReturn:
        self.watchdog.note("reporting an error", slow=True)  # or a short timeout could cut the report off
        if isinstance(error, RankLost):
            message = f"Another rank has ended or cannot be reached. Run again to resume. ({error.__cause__})"
            self.pulse.fail(Failure(message, 1), everywhere=True)
        if self.elastic and not isinstance(error, InputError | DivergedError):
            log.error("Rank %d leaves the job: %s", self.rank, describe(error).message)
            self.abort(1)
        self.pulse.fail(describe(error))

    def abort(self, exit_code: int, together: bool = False) -> NoReturn:
        """Exit at once, as the usual way out could wait for ever. `together` says that all ranks are doing so."""
        self.watchdog.dismiss()
        sys.stdout.flush()
        if self._launcher.kind == "mpi":
            if together and self.rank > 0:
                time.sleep(5)  # one abort ends all, and each prints a banner
            _abort_mpi(exit_code)
        elif together:
            self._hvd.shutdown()  # or Gloo would report every closed connection
        os._exit(exit_code)

    def _gather(self, value: Any, name: str, wait: Callable[[int], Tensor]) -> list[Any]:
        with self._connected():
            mine = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
            joined = io.BytesIO(wait(self._hvd.allgather_async(mine, name)).numpy().tobytes())
        return [pickle.load(joined) for _ in range(self.size)]

    def _gather_states(self, state: Any) -> list[Any]:
        def wait(handle: int) -> Tensor:
            while not self._hvd.poll(handle):
                if self._leaving.wait(0.05):
                    raise RankLost
            return self._hvd.synchronize(handle)

        return self._gather(state, "pulse", wait)

    def _wait(self, handle: int) -> Tensor:
        """Horovod's own wait spins on a core, and lets no signal handler run."""
        started = noted = time.monotonic()
        while not self._hvd.poll(handle):
            time.sleep(0.0005 if noted == started else 0.005)
            if (now := time.monotonic()) > noted + 0.5:
                noted = now
                self.note_waiting(now - started)
        return self._hvd.synchronize(handle)

    def note_waiting(self, seconds: float) -> None:
        """A hung rank is ended by its own watchdog, which can name it. This catches a host that has vanished."""
        self.watchdog.note_waiting()
        if self.watchdog.patience and seconds > 2 * self.watchdog.patience + 10:
            raise UpsnetError(f"The other ranks have not answered for {seconds:.0f} s. Check their hosts and network.")

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except self._hvd.HorovodInternalError as error:
            raise RankLost from error


def _abort_mpi(exit_code: int) -> None:
    with suppress(ImportError):  # mpirun also ends a job when a rank exits, but srun may not
        import mpi4py

        mpi4py.rc.initialize = False  # Horovod has
        from mpi4py import MPI

        MPI.COMM_WORLD.Abort(exit_code)


def _configure_horovod(launcher: Launcher) -> None:
    # Which tensors get fused depends on timing, and the rounding on that. Our buckets are large and fixed.
    os.environ["HOROVOD_FUSION_THRESHOLD"] = "0"
    defaults = {
        "HOROVOD_STALL_CHECK_DISABLE": "1",  # it would cry wolf whenever rank 0 downloads or evaluates
        "HOROVOD_GLOO_TIMEOUT_SECONDS": "120" if launcher.elastic else str(2 * SLOW_WORK_SECONDS),
    }
    if not torch.cuda.is_available():
        # Horovod's thread wakes every cycle and spins until its peers do, on cores that are busy with the model.
        defaults |= {"HOROVOD_CYCLE_TIME": "2", "OMPI_MCA_mpi_yield_when_idle": "1"}
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    if launcher.elastic:  # with this and the fusion threshold both fixed, Horovod crashes when it starts a second time
        os.environ.pop("HOROVOD_CYCLE_TIME", None)


def _import_horovod(launcher: Launcher) -> Any:
    try:
        import horovod.torch as hvd

        has_controller = hvd.mpi_built() if launcher.kind == "mpi" else hvd.gloo_built()
    except (ImportError, OSError, AttributeError) as error:
        raise launcher.refusal(f"Horovod does not load with this torch ({error}). Run `make horovod`.") from error
    if not has_controller:
        raise launcher.refusal(f"Horovod was built without {launcher.kind}. Install it and run `make horovod`.")
    return hvd


@contextmanager
def join() -> Iterator[Cluster]:
    """This process's place in its job. With several ranks, an exception is reported once and ends them all."""
    launcher = Launcher.detect()
    launcher.check()
    host.undo_default_binding()
    watchdog = Watchdog()
    try:
        with _alone(watchdog) if launcher.alone else _together(watchdog, launcher) as cluster:
            yield cluster
    finally:
        watchdog.dismiss()


@contextmanager
def _alone(watchdog: Watchdog) -> Iterator[Cluster]:
    try:
        yield Cluster(watchdog)
    except Exception as error:
        if (explained := with_remedy(error)) is error:
            raise
        raise explained from error


@contextmanager
def _together(watchdog: Watchdog, launcher: Launcher) -> Iterator[Cluster]:
    cluster = HorovodCluster(watchdog, launcher)
    try:
        cluster.settle()
        yield cluster
        cluster.pulse.finish(cluster.note_waiting)
    except BaseException as error:
        cluster.fail(error)
