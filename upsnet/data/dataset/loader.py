"""Which samples a rank trains on in each step, and worker processes that prepare them ahead of time.

Batches cross over sockets or pipes. Unlike torch's `DataLoader` this needs no room in /dev/shm, knows which images a
dead worker held, and leaves no workers behind when the rank is killed.
"""

import traceback
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch

from upsnet.config import TrainConfig
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.dataset.workers import LOST, Worker, Workers
from upsnet.errors import UpsnetError, with_remedy
from upsnet.structures.batch import Batch

MICRO_BATCHES_AHEAD = 2  # for each worker


class Loaded(NamedTuple):
    batch: Batch
    problems: list[str]  # about unreadable images, which others replaced


def plan_micro_batches(config: TrainConfig, step: int, rank: int, size: int) -> list[range]:
    """Return the sample numbers of a rank's micro-batches. Together, any `size` of ranks take the same batch."""
    mine = range(step * config.batch_size, (step + 1) * config.batch_size)[rank::size]
    return [mine[start : start + config.images_per_pass] for start in range(0, len(mine), config.images_per_pass)]


def load(samples: TrainingSamples, numbers: Sequence[int]) -> Loaded:
    drawn = [samples.draw(number) for number in numbers]
    return Loaded(Batch.collate([sample for sample, _ in drawn]), [text for _, texts in drawn for text in texts])


class Loader:
    """Loads micro-batches in the rank itself, or in `workers` processes, which are ready once it is constructed."""

    def __init__(self, samples: TrainingSamples, workers: int, pin_memory: bool) -> None:
        self._samples, self._gpu = samples, torch.cuda.current_device() if pin_memory else None
        self._workers = Workers(partial(_load_or_explain, samples), workers) if workers else None
        self._receivers = [ThreadPoolExecutor(1, "loader") for _ in range(workers)]  # they work while the rank trains
        self._ordered: dict[range, Future[Loaded]] = {}
        self._orders = 0
        self.depth = MICRO_BATCHES_AHEAD * workers

    def names(self, numbers: range) -> str:
        return ", ".join(self._samples.name(number) for number in numbers)

    def get(self, numbers: range, upcoming: list[range]) -> Loaded:
        """Load one micro-batch, and start on the first `depth` of the upcoming ones."""
        if self._workers is None:
            return self._pinned(load(self._samples, numbers))
        wanted = [numbers, *upcoming[: self.depth]]
        self._ordered = {each: self._ordered.get(each) or self._order(self._workers, each) for each in wanted}
        return self._ordered.pop(numbers).result()

    def close(self) -> None:
        if self._workers is not None:
            for worker, receiver in zip(self._workers.members, self._receivers, strict=True):
                worker.hang_up()
                receiver.shutdown(cancel_futures=True)
            self._workers.close()

    def _order(self, workers: Workers, numbers: range) -> Future[Loaded]:
        self._orders += 1
        turn = self._orders % len(self._receivers)
        return self._receivers[turn].submit(self._fetch, workers.members[turn], numbers, self.names(numbers))

    def _fetch(self, worker: Worker, numbers: range, names: str) -> Loaded:
        try:
            reply = worker.ask(numbers)
        except LOST as error:
            raise UpsnetError(
                f"The loader worker with process id {worker.pid} crashed or was killed while reading {names}. "
                "If memory ran out, lower `data.workers`; otherwise run `upsnet check-data`."
            ) from error
        if isinstance(reply, Exception):
            raise reply
        return self._pinned(reply)

    def _pinned(self, loaded: Loaded) -> Loaded:
        if self._gpu is None:
            return loaded
        with torch.cuda.device(self._gpu):  # or a receiver's thread would open a context on GPU 0
            return loaded._replace(batch=loaded.batch.pin_memory())


def _load_or_explain(samples: TrainingSamples, numbers: range) -> Loaded | Exception:
    try:
        return load(samples, numbers)
    except Exception as error:
        if isinstance(explained := with_remedy(error, "Lower `data.workers` or `data.sizes`."), UpsnetError):
            return explained
        names = ", ".join(samples.name(number) for number in numbers)
        return UpsnetError(f"A loader worker failed while reading {names}:\n{traceback.format_exc().rstrip()}")
