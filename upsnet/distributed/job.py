"""Joining the job that the launcher started, and leaving it cleanly whatever happens."""

import importlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch

from upsnet.console import console
from upsnet.distributed.cluster import Cluster, ConnectedCluster
from upsnet.distributed.devices import choose_device, unbound
from upsnet.distributed.engine import Engine
from upsnet.distributed.failure import Failure, RankLost
from upsnet.distributed.launcher import Launcher
from upsnet.distributed.watchdog import Watchdog
from upsnet.errors import DivergedError, InputError, remedies

log = logging.getLogger(__name__)

ENGINES = {  # by the kind of launcher
    "gloo": ("upsnet.distributed.horovod_engine", "HorovodEngine"),
    "mpi": ("upsnet.distributed.horovod_engine", "HorovodEngine"),
    "torch": ("upsnet.distributed.torch_engine", "TorchEngine"),
}


@contextmanager
def join(
    device: str | None = None, *, memory_advice: str = "Lower `test.size`.", owns_process: bool = True
) -> Iterator[Cluster]:
    """Join the job for a block, on `device`, or else on this rank's GPU or the CPU.

    With `owns_process`, an exception on one of several ranks is reported once, and all exit. Without it, every rank
    raises. `memory_advice` says what to do if memory runs out.
    """
    launcher = Launcher.detect()
    launcher.check()
    with ExitStack() as cleanup:
        cleanup.enter_context(unbound())
        # A lone process that is not ours holds up no one, and may be standing in a debugger.
        watchdog = cleanup.enter_context(closing(Watchdog(launcher.rank, may_kill=owns_process or not launcher.alone)))
        with remedies(memory_advice):
            if launcher.alone:
                cluster = Cluster(watchdog, choose_device(asked=device))
                cleanup.enter_context(torch.cuda.device(cluster.device if cluster.device.type == "cuda" else -1))
                yield cluster
            else:
                cleanup.enter_context(_restoring_settings())
                with _connect(launcher, watchdog, device, memory_advice, owns_process) as cluster:
                    yield cluster


@contextmanager
def _connect(
    launcher: Launcher, watchdog: Watchdog, device: str | None, memory_advice: str, owns_process: bool
) -> Iterator[Cluster]:
    """Connect to the other ranks for a block, and end the job together with them if the block raises."""
    module, name = ENGINES[launcher.kind]
    engine: Engine = getattr(importlib.import_module(module), name)(launcher, owns_process)
    cluster = ConnectedCluster(engine, watchdog, elastic=launcher.elastic, owns_process=owns_process)
    cluster.connect()
    try:
        cluster.take_device(device)
        yield cluster
        cluster.finish()
    except BaseException as error:
        failure, rank_lost = Failure.of(error, memory_advice), isinstance(error, RankLost)
        ends_job = cluster.has_failed or isinstance(error, InputError | DivergedError | RankLost)
        if cluster.elastic and owns_process and not ends_job:
            log.error("Rank %d leaves the job: %s", cluster.rank, failure.message)
            cluster.abort(1)
        first = cluster.fail(failure, rank_lost=rank_lost)
        if rank_lost:
            raise first.as_error() from error
        raise


@contextmanager
def _restoring_settings() -> Iterator[None]:
    """Restore the threads, log level and GPU that a rank sets during a block."""
    logger = logging.getLogger("upsnet")
    threads, level, quiet = torch.get_num_threads(), logger.level, console.quiet
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        logger.setLevel(level)
        console.quiet = quiet
        if gpu is not None:
            torch.cuda.set_device(gpu)
