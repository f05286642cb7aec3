"""What the rest of the package sees of a job: this rank's place in it, and the collectives."""

from collections.abc import Iterable
from typing import TypeVar, cast

import torch
from torch import Tensor

from upsnet.distributed.watchdog import Watchdog

T = TypeVar("T")


class Cluster:
    """A lone process. In the `ConnectedCluster` of a larger job, every rank must make the same calls in order."""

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
        """On the leader of an elastic job: whether the launcher has other hosts to offer."""
        return False

    def allgather(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        self.watchdog.renew()
        return [value]

    def broadcast(self, value: T | None) -> T:
        """The leader's value."""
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
