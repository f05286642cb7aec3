"""Sharing a split's images among the ranks.

Ranks work in rounds of a few images each, and exchange what they found after each. So memory is bounded, and every
rank sees the outcomes in the split's order, whatever the number of ranks. Within a rank, reading, the model and scoring
overlap.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar

from upsnet.data.labels import Labelled
from upsnet.data.split import Split
from upsnet.io.channels import UnreadableImage

IMAGES_PER_ROUND = 4  # on each rank
MOST_WORKERS = 4  # threads that finish images; more would only queue for the interpreter
T = TypeVar("T")


class Ranks(Protocol):
    """The part of a cluster's interface that evaluation uses."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def allgather(self, item: Any, /) -> list[Any]: ...


class Alone:
    """A process with no other ranks."""

    rank, size = 0, 1

    def allgather(self, item: Any, /) -> list[Any]:
        return [item]


@dataclass(frozen=True)
class Skipped:
    """An image that could not be read."""

    reason: str


@dataclass(frozen=True)
class Later(Generic[T]):
    """The rest of an image's work, which needs no model. A worker thread does it while the model runs on."""

    finish: Callable[[], T]


def evenly_spaced(count: int, limit: int | None) -> list[int]:
    """Return at most `limit` of the numbers below `count`, spread over the whole range."""
    chosen = count if limit is None else min(count, limit)
    return [n * count // chosen for n in range(chosen)]


def map_images(
    work: Callable[[int, Labelled], T | Later[T]], split: Split, indices: Sequence[int], cluster: Ranks
) -> Iterator[T | Skipped]:
    """Run `work(index, labelled image)` for each index on one of the ranks, and yield the outcomes on all, in order.

    A `Later` is finished first, and an unreadable image gives `Skipped`.
    """
    per_round, workers = IMAGES_PER_ROUND * cluster.size, min(MOST_WORKERS, max(1, (os.cpu_count() or 1) - 1))
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(workers) as finishers:
        readings = ((index, reader.submit(split.read, index)) for index in indices[cluster.rank :: cluster.size])
        started = (_start(work, split, *reading, finishers) for reading in _ahead(readings, 1))
        outcomes = (each.result() if isinstance(each, Future) else each for each in _ahead(started, workers))
        for start in range(0, len(indices), per_round):
            count = min(per_round, len(indices) - start)
            parts = cluster.allgather(list(islice(outcomes, len(range(cluster.rank, count, cluster.size)))))
            yield from (parts[n % cluster.size][n // cluster.size] for n in range(count))


def _start(
    work: Callable[[int, Labelled], T | Later[T]], split: Split, index: int, reading: Future[Labelled], pool: Executor
) -> T | Future[T] | Skipped:
    try:
        outcome = work(index, reading.result())
    except UnreadableImage as error:
        name = "" if reading.exception() else f"{split.info(index).path}: "  # `work` sees only pixels
        return Skipped(f"{name}{error}")
    return pool.submit(outcome.finish) if isinstance(outcome, Later) else outcome


def _ahead(items: Iterator[T], count: int) -> Iterator[T]:
    """Yield the same items, each after `count` later ones have been made."""
    made = deque(islice(items, count))
    for item in items:
        made.append(item)
        yield made.popleft()
    yield from made
