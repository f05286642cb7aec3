"""Which samples a rank trains on in each step, and worker processes that prepare them ahead of time.

Batches cross over sockets. Unlike torch's `DataLoader` this needs no room in /dev/shm, knows which images a dead worker
held, and leaves no workers behind when the rank is killed.
"""

import multiprocessing
import pickle
import signal
import socket
import traceback
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from upsnet.allocator import keep_freed_memory
from upsnet.config import TrainConfig
from upsnet.data.samples import TrainingSamples
from upsnet.errors import UpsnetError
from upsnet.structures import Batch

PASSES_AHEAD = 2  # for each worker


class Loaded(NamedTuple):
    batch: Batch
    problems: list[str]  # about unreadable images, which others replaced


def plan_passes(config: TrainConfig, step: int, rank: int, size: int) -> list[range]:
    """The sample numbers of each of a rank's passes. Over all ranks they are the same batch, whatever `size` is."""
    mine = range(step * config.batch_size, (step + 1) * config.batch_size)[rank::size]
    return [mine[start : start + config.images_per_pass] for start in range(0, len(mine), config.images_per_pass)]


def load(samples: TrainingSamples, numbers: Sequence[int]) -> Loaded:
    drawn = [samples.draw(number) for number in numbers]
    return Loaded(Batch.collate([sample for sample, _ in drawn]), [text for _, texts in drawn for text in texts])


class Loader:
    def __init__(self, samples: TrainingSamples, workers: int, pin_memory: bool) -> None:
        self._samples, self._pin_memory = samples, pin_memory
        self._workers = [_Worker(samples, pin_memory) for _ in range(workers)]
        self._ordered: dict[range, Future[Loaded]] = {}
        self._orders = 0
        self.depth = PASSES_AHEAD * workers

    def names(self, numbers: range) -> str:
        return ", ".join(self._samples.name(number) for number in numbers)

    def get(self, numbers: range, upcoming: list[range]) -> Loaded:
        """Load one pass, and start on the first `depth` of the upcoming ones."""
        if not self._workers:
            loaded = load(self._samples, numbers)
            return loaded._replace(batch=loaded.batch.pin_memory()) if self._pin_memory else loaded
        wanted = [numbers, *upcoming[: self.depth]]
        self._ordered = {each: self._ordered.get(each) or self._order(each) for each in wanted}
        return self._ordered.pop(numbers).result()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _order(self, numbers: range) -> Future[Loaded]:
        self._orders += 1
        return self._workers[self._orders % len(self._workers)].order(numbers, self.names(numbers))


class _Worker:
    """A process, and a thread that receives its batches while the rank trains."""

    def __init__(self, samples: TrainingSamples, pin_memory: bool) -> None:
        # A plain fork is unsafe once MPI or CUDA runs. Forks of a fresh server share its imports and start at once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = context.Process(target=_serve, args=(samples, theirs), name="upsnet-loader", daemon=True)
            self._process.start()
        self._replies = self._socket.makefile("rb")
        self._gpu = torch.cuda.current_device() if pin_memory else None
        self._thread = ThreadPoolExecutor(1, "loader")

    def order(self, numbers: range, names: str) -> Future[Loaded]:
        return self._thread.submit(self._fetch, numbers, names)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._socket.shutdown(socket.SHUT_RDWR)
        self._process.kill()
        self._thread.shutdown()
        self._process.join()
        self._replies.close()
        self._socket.close()

    def _fetch(self, numbers: range, names: str) -> Loaded:
        try:
            self._socket.sendall(pickle.dumps(numbers))
            reply = pickle.load(self._replies)
        except (EOFError, ConnectionError, pickle.UnpicklingError) as error:
            raise UpsnetError(
                f"The loader worker with process id {self._process.pid} crashed or was killed while reading {names}. "
                "If memory ran out, lower `data.workers`; otherwise run `upsnet check-data`."
            ) from error
        if isinstance(reply, Exception):
            raise reply
        if self._gpu is None:
            return reply
        with torch.cuda.device(self._gpu):  # or this thread would open a context on GPU 0
            return reply._replace(batch=reply.batch.pin_memory())


class _TensorPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """As arrays, tensors are written from their own memory and read into their new one, with no copy between."""
        return (torch.from_numpy, (value.numpy(),)) if isinstance(value, torch.Tensor) else NotImplemented


def _serve(samples: TrainingSamples, rank: socket.socket) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # the whole job gets these, and the rank needs data until it has stopped
    torch.set_num_threads(1)
    keep_freed_memory()
    with suppress(EOFError, ConnectionError), rank.makefile("rwb") as stream:  # the rank has ended
        while True:
            _TensorPickler(stream, protocol=5).dump(_load_or_explain(samples, pickle.load(stream)))
            stream.flush()


def _load_or_explain(samples: TrainingSamples, numbers: range) -> Loaded | Exception:
    try:
        return load(samples, numbers)
    except (UpsnetError, MemoryError) as error:
        return error
    except Exception:
        names = ", ".join(samples.name(number) for number in numbers)
        return UpsnetError(f"A loader worker failed while reading {names}:\n{traceback.format_exc().rstrip()}")
