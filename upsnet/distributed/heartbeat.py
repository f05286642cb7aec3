"""How one rank's failure reaches the others, whatever they are doing.

A thread on each rank exchanges the rank's state with all others twice a second. When any has failed, all learn of the
first failure, and rank 0 can report it, once, before any rank exits.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from upsnet.distributed.failure import Failure, RankLost

INTERVAL_SECONDS = 0.5
State = Failure | Literal["working", "waiting", "done"]


class Heartbeat:
    """`gather` exchanges the states. After a failure the thread calls `report`, and once all ranks have, `end`."""

    def __init__(
        self,
        gather: Callable[[State], list[State]],
        report: Callable[[Failure], None],
        end: Callable[[Failure], None],
    ) -> None:
        self._gather, self._report, self._end = gather, report, end
        self.waiting = False  # whether this rank is waiting for the others
        self.someone_worked_at = time.monotonic()
        self.failure: Failure | None = None  # the job's first, once it is known here
        self.loss: RankLost | None = None  # why no more beats can be exchanged
        self.all_done = False
        self._outcome: State | None = None
        self._hurry = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def announce(self, outcome: Failure | Literal["done"]) -> None:
        """Tell the others how this rank has ended."""
        self._outcome = outcome
        self._hurry.set()

    def has_stopped(self, within: float | None = 0) -> bool:
        """Wait so many seconds for the thread, which stops when all are done, one has failed, or one is lost."""
        self._thread.join(within)
        return not self._thread.is_alive()

    def _beat(self) -> None:
        try:
            while not self.all_done and not self.failure:
                self._hurry.wait(INTERVAL_SECONDS)
                self._hurry.clear()
                states = self._gather(self._outcome or ("waiting" if self.waiting else "working"))
                self.all_done = all(state == "done" for state in states)
                if "working" in states:
                    self.someone_worked_at = time.monotonic()
                if failed := [(rank, state) for rank, state in enumerate(states) if isinstance(state, Failure)]:
                    self._fail(*failed[0])
        except RankLost as loss:
            self.loss = loss

    def _fail(self, rank: int, failure: Failure) -> None:
        self.failure = replace(failure, message=f"Rank {rank}: {failure.message}") if rank else failure
        self._report(self.failure)
        with suppress(RankLost):
            self._gather("done")  # a launcher ends all ranks when the first exits, so none may before the report
        self._end(self.failure)
