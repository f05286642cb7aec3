"""A rank's view of its job: its place in it, and the collectives, which are supervised alike on every engine."""

import logging
import os
import pickle
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from upsnet.console import console
from upsnet.distributed.devices import Placement, check_placements, choose_device, divide_cores
from upsnet.distributed.engine import Channel, Engine, Transfer
from upsnet.distributed.failure import Failure, Heartbeat, RankLost
from upsnet.distributed.watchdog import SLOW_WORK_SECONDS, Watchdog
from upsnet.errors import UpsnetError
from upsnet.operators.layout import in_memory_order

T = TypeVar("T")
log = logging.getLogger(__name__)
FIRST_SUM_SECONDS = 110
DELIVERY_SECONDS = 10  # for the news of a failure to reach the others
SILENCE_SECONDS = 10  # beyond twice the timeout, before ranks that are not heard at work count as gone
EXIT_SECONDS = 10  # for the engine to disconnect
_NETWORK_ADVICE = (
    "Check that all have started, and that each host reaches the others. To name the network interface, use "
    "`horovodrun --network-interface`, or GLOO_SOCKET_IFNAME under torchrun."
)
_NCCL_ADVICE = (
    "Run again with NCCL_DEBUG=INFO to see why. The usual remedies are NCCL_SOCKET_IFNAME (the interface that joins "
    "the hosts), NCCL_IB_DISABLE=1, NCCL_P2P_DISABLE=1 and a larger /dev/shm."
)


class Cluster:
    """A job of one process, and the base of `ConnectedCluster`."""

    rank, size = 0, 1
    engine_name: str | None = None
    elastic = False

    def __init__(self, watchdog: Watchdog, device: torch.device) -> None:
        self.watchdog, self.device = watchdog, device

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0, which alone reads weights, writes the run's folder and calls the callbacks."""
        return self.rank == 0

    @property
    def hosts_changed(self) -> bool:
        """Whether the launcher of an elastic job has other hosts to offer. Only the leader is told."""
        return False

    def allgather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        self.watchdog.renew()
        return [value]

    def broadcast(self, value: T | None) -> T:
        """Return the leader's value."""
        return cast(T, self.allgather(value if self.is_leader else None)[0])

    def barrier(self) -> None:
        self.allgather(None)

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with the leader's."""

    def start_sum(self, tensor: Tensor, name: str) -> None:
        """Start to sum a contiguous tensor over the ranks, in place."""

    def finish_sums(self) -> None:
        """Wait for all sums that were started."""

    def rejoin(self) -> None:
        """In an elastic job, meet the ranks that there are now. This rank may get another number."""


class ConnectedCluster(Cluster):
    """One of several ranks, which must all make the same calls in the same order.

    With `owns_process`, a failure on any rank is reported once and the process exits. Otherwise it is raised.
    """

    def __init__(self, engine: Engine, watchdog: Watchdog, *, elastic: bool, owns_process: bool) -> None:
        super().__init__(watchdog, torch.device("cpu"))
        self._engine, self.engine_name, self.elastic, self._owns_process = engine, engine.name, elastic, owns_process
        self._log_level = logging.getLogger("upsnet").level

    @property
    def hosts_changed(self) -> bool:
        return self._engine.hosts_changed

    @property
    def has_failed(self) -> bool:
        """Whether some rank has announced that the job must end."""
        return self._heartbeat.failure is not None

    def connect(self) -> None:
        """Meet the other ranks and start the heartbeat."""
        self.watchdog.set_deadline(SLOW_WORK_SECONDS, f"It has not met the other ranks. {_NETWORK_ADVICE}")
        self._engine.connect()
        self.rank = self.watchdog.rank = self._engine.rank
        self.size = self._engine.size
        self._sums: list[Transfer] = []
        self._leaving = threading.Event()
        self._heartbeat = Heartbeat(self._gather_states, self._report, self._end_together)
        self._heartbeat.start()
        # The ranks all say the same things, and those of one host meet the same problems.
        console.quiet = not self.is_leader
        level = logging.ERROR if self._engine.local_rank else logging.WARNING
        logging.getLogger("upsnet").setLevel(self._log_level if self.is_leader else level)

    def take_device(self, asked: str | None) -> None:
        """Choose this rank's device and cores, and check that the ranks can sum a tensor on those devices."""
        engine, self._asked = self._engine, asked
        self.device = choose_device(engine.local_rank, engine.local_size, asked)
        divide_cores(engine.local_size)
        check_placements(self.allgather(Placement.of(self.device)))
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            engine.use_gpu(self.device)
            if engine.local_size > 1 and shutil.disk_usage("/dev/shm").free < 1 << 30:
                log.warning("/dev/shm has under 1 GB free, which NCCL may need. Raise it (Docker: `--shm-size=8g`).")
        self._sum_one_value()

    def rejoin(self) -> None:
        self.watchdog.note("leaving the previous ranks", slow=True)
        self._leaving.set()
        self._heartbeat.has_stopped(within=None)
        self._engine.disconnect()
        self.connect()
        self.take_device(self._asked)

    def allgather(self, value: T) -> list[T]:
        values = self._gather(value, "main", self._wait)
        self.watchdog.renew()
        return values

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        views = list(map(in_memory_order, tensors))
        for transfer in [self._engine.start_broadcast(view, f"state.{number}") for number, view in enumerate(views)]:
            self._wait(transfer)
        # Torch does not count an engine's writes, and the cache of folded norms goes by that count.
        torch.autograd.graph.increment_version(views)

    def start_sum(self, tensor: Tensor, name: str) -> None:
        self._sums.append(self._engine.start_sum(tensor, name))

    def finish_sums(self) -> None:
        while self._sums:
            self._wait(self._sums.pop(0))
        if self.elastic and self.device.type == "cuda":
            self.barrier()  # when a rank dies, Horovod aborts NCCL and may report a partial sum as done

    def finish(self) -> None:
        """Wait until every rank has finished, and disconnect."""
        self._heartbeat.announce("done")
        started = time.monotonic()
        while not self._heartbeat.has_stopped(within=0.5):
            self._keep_waiting(started)
        if not self._heartbeat.all_done:
            raise RankLost
        if not self._in_bounded_time(self._engine.disconnect):
            log.warning("%s has not shut down in %d s. The work is done all the same.", self.engine_name, EXIT_SECONDS)
            if self._owns_process:
                self._exit(0)  # the interpreter's own way out would wait for it again

    def fail(self, failure: Failure, *, rank_lost: bool) -> Failure:
        """End the job after an error here. Exit if we own the process, or else return the job's first failure."""
        self.watchdog.note("reporting an error", slow=True)  # or a short timeout could cut the report off
        self._heartbeat.announce(failure)
        if not self._heartbeat.has_stopped(within=DELIVERY_SECONDS) and self._heartbeat.failure:
            self._heartbeat.has_stopped(within=EXIT_SECONDS)  # it is ending the process
        first = self._heartbeat.failure or failure
        if self._owns_process:
            if not self._heartbeat.failure and (self.is_leader or not rank_lost):  # the news could not travel
                log.error("Rank %d: %s", self.rank, failure.message)
            self.abort(first.exit_code)
        self._leaving.set()
        self._in_bounded_time(self._engine.abandon)
        return first

    def abort(self, exit_code: int, *, together: bool = False) -> NoReturn:
        """Exit at once, as a normal exit could wait for ever. `together` says that all ranks are doing so."""
        sys.stdout.flush()
        self._in_bounded_time(lambda: self._engine.abort(exit_code, together))
        self._exit(exit_code)

    def _exit(self, exit_code: int) -> NoReturn:
        self.watchdog.dismiss()
        sys.stdout.flush()
        os._exit(exit_code)

    def _in_bounded_time(self, shut_down: Callable[[], None]) -> bool:
        """Run `shut_down`, which can block after a GPU's fault, and return whether it ended in time."""
        self.watchdog.expect_end(2 * EXIT_SECONDS)  # in case it blocks while it holds the interpreter
        thread = threading.Thread(target=shut_down, name="shutdown", daemon=True)
        thread.start()
        thread.join(EXIT_SECONDS)
        return not thread.is_alive()

    def _report(self, failure: Failure) -> None:
        if self._owns_process and self.is_leader:
            log.error("%s", failure.message)

    def _end_together(self, failure: Failure) -> None:
        if self._owns_process:
            self.abort(failure.exit_code, together=True)

    def _sum_one_value(self) -> None:
        """Try a first allreduce under a deadline. NCCL connects only now, so this is where it fails or hangs."""
        advice = _NCCL_ADVICE if self.device.type == "cuda" else _NETWORK_ADVICE
        problem = f"The ranks have met, but cannot sum one value on their devices through {self.engine_name}"
        self.barrier()
        self.watchdog.set_deadline(FIRST_SUM_SECONDS, f"{problem}: no answer in {FIRST_SUM_SECONDS} s. {advice}")
        try:
            total = self._wait(self._engine.start_sum(torch.ones(1, device=self.device), "first")).item()
        except RankLost as error:
            if self.elastic:
                raise
            raise UpsnetError(f"{problem} ({error.__cause__}). {advice}") from error
        if total != self.size:
            raise UpsnetError(f"{problem}: {self.size} ones add up to {total:g}. {advice}")
        self.watchdog.note("starting", slow=True)

    def _gather(self, value: Any, channel: Channel, wait: Callable[[Transfer], Tensor]) -> list[Any]:
        """Gather a picklable value from every rank, in two collectives: the lengths, and then the padded bytes."""
        mine = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        longest = int(wait(self._engine.start_gather(torch.tensor([len(mine)]), channel)).max())
        rows = wait(self._engine.start_gather(F.pad(mine, (0, longest - len(mine))), channel)).view(self.size, -1)
        return [pickle.loads(row.data) for row in rows.numpy()]  # a pickle ends by itself, before the padding

    def _gather_states(self, state: Any) -> list[Any]:
        def wait(transfer: Transfer) -> Tensor:
            while not transfer.is_done():
                if self._leaving.wait(0.02):
                    raise RankLost
            return transfer.result()

        return self._gather(state, "heartbeat", wait)

    def _wait(self, transfer: Transfer) -> Tensor:
        """Wait by polling: the engines' own waits let no signal handler run, and Horovod's spins on a core."""
        started = noted = time.monotonic()
        while not transfer.is_done():
            time.sleep(0.0005 if noted == started else 0.005)
            if (now := time.monotonic()) > noted + 0.5:
                noted = now
                self._keep_waiting(started)
        self._heartbeat.waiting = False
        return transfer.result()

    def _keep_waiting(self, since: float) -> None:
        """Note that this rank is waiting, and raise if no answer can come. A slow rank is left to its own watchdog."""
        self._heartbeat.waiting = True
        self.watchdog.note_waiting()
        if self._heartbeat.failure and not self._owns_process:
            raise RankLost
        if self._heartbeat.loss:  # a sum over NCCL with a dead rank neither ends nor fails
            raise RankLost from self._heartbeat.loss.__cause__
        seconds = time.monotonic() - max(since, self._heartbeat.someone_worked_at)
        if self.watchdog.patience and seconds > 2 * self.watchdog.patience + SILENCE_SECONDS:
            raise UpsnetError(f"The other ranks have not answered for {seconds:.0f} s. Check their hosts and network.")
