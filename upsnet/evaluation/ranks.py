"""Sharing a split's images among the ranks.

Ranks work in rounds of a few images each, and exchange what they found after each. So memory is bounded, and every
rank sees the outcomes in the split's order, whatever the number of ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from upsnet.data.labels import Labelled
    from upsnet.data.split import Split

IMAGES_PER_ROUND = 4  # on each rank
T = TypeVar("T")


class Ranks(Protocol):
    """What evaluation needs of a cluster."""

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


def evenly_spaced(count: int, limit: int | None) -> list[int]:
    """At most `limit` of the numbers below `count`, spread over the whole range."""
    chosen = count if limit is None else min(count, limit)
    return [n * count // chosen for n in range(chosen)]


def map_images(
    work: Callable[[int, Labelled], T], split: Split, indices: Sequence[int], cluster: Ranks
) -> Iterator[T | Skipped]:
    """Yield `work(index, labelled image)` for each index, in order and on every rank, having run it on one."""
    from upsnet.data.channels import UnreadableImage  # imports torch

    per_round = IMAGES_PER_ROUND * cluster.size
    with ThreadPoolExecutor(1) as reader:  # decodes the next image while the model runs
        for start in range(0, len(indices), per_round):
            batch = indices[start : start + per_round]
            readings = [(index, reader.submit(split.read, index)) for index in batch[cluster.rank :: cluster.size]]
            mine: list[T | Skipped] = []
            for index, reading in readings:
                try:
                    mine.append(work(index, reading.result()))
                except UnreadableImage as error:
                    name = "" if reading.exception() else f"{split.info(index).path}: "  # `work` sees only pixels
                    mine.append(Skipped(f"{name}{error}"))
            parts = cluster.allgather(mine)
            yield from (parts[n % cluster.size][n // cluster.size] for n in range(len(batch)))
