"""What the loop and its hooks share."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from upsnet.data.split import Split
from upsnet.distributed.ranks import Cluster
from upsnet.training.callbacks.events import Callbacks
from upsnet.training.folder import RunFolder
from upsnet.training.requests import StopRequests
from upsnet.training.state import TrainingState


class Stopwatch:
    """Counts training time, which leaves out start-up and validation."""

    def __init__(self) -> None:
        self._lap_began = time.monotonic()

    def lap(self) -> float:
        """The seconds since the last call."""
        began, self._lap_began = self._lap_began, time.monotonic()
        return self._lap_began - began

    @contextmanager
    def paused(self) -> Iterator[None]:
        paused_at = time.monotonic()
        yield
        self._lap_began += time.monotonic() - paused_at


@dataclass
class Context:
    state: TrainingState
    cluster: Cluster
    train: Split
    val: Split | None
    tuning: Split  # the images that thresholds may be tuned on
    requests: StopRequests
    callbacks: Callbacks  # only the leader has any
    leaders_folder: RunFolder | None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    saved_at: float = field(default_factory=time.monotonic)
    saved_step: int | None = None

    @property
    def folder(self) -> RunFolder:
        assert self.leaders_folder, "only the leader has the folder"
        return self.leaders_folder

    def save_checkpoint(self) -> bool:
        """Save on the leader, and return there whether it worked."""
        self.saved_at, self.saved_step = time.monotonic(), self.state.progress.step
        if not self.cluster.is_leader:
            return False
        self.cluster.watchdog.note("saving a checkpoint", slow=True)
        return self.folder.save_checkpoint(self.state)
