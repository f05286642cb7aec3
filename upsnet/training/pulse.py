"""How one rank's failure reaches the others, whatever they are doing.

A thread on each rank exchanges the rank's state with all others twice a second. When any has failed, rank 0 reports
the first failure, once, and the job ends.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NoReturn

from upsnet.training.failure import Failure

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 0.5
DELIVERY_SECONDS = 10
State = Failure | Literal["working", "done"]


class RankLost(Exception):
    """The set of ranks broke or changed, so that no collective can complete."""


class Pulse:
    def __init__(
        self, rank: int, gather: Callable[[State], list[State]], abort: Callable[[int, bool], NoReturn]
    ) -> None:
        self._rank, self._gather, self._abort = rank, gather, abort
        self._state: State = "working"
        self._news = threading.Event()
        self._reported: Failure | None = None
        self._all_done = False
        self._thread = threading.Thread(target=self._listen, name="pulse", daemon=True)
        self._thread.start()

    def join(self) -> None:
        self._thread.join()

    def finish(self, waiting: Callable[[float], None]) -> None:
        """Return when every rank has finished. Until then, call `waiting` with the seconds so far."""
        self._tell("done")
        started = time.monotonic()
        while self._thread.is_alive():
            waiting(time.monotonic() - started)
            self._thread.join(INTERVAL_SECONDS)
        if not self._all_done:
            raise RankLost

    def fail(self, failure: Failure, *, everywhere: bool = False) -> NoReturn:
        """End the job. Where the news cannot travel, report it here, unless it is known `everywhere`."""
        self._tell(failure)
        self._thread.join(DELIVERY_SECONDS)
        if self._reported is None and (self._rank == 0 or not everywhere):
            log.error("Rank %d: %s", self._rank, failure.message)
        self._abort((self._reported or failure).exit_code, False)

    def _tell(self, state: State) -> None:
        self._state = state
        self._news.set()

    def _listen(self) -> None:
        with suppress(RankLost):  # the main thread meets the same at its next collective
            while not self._all_done:
                self._news.wait(INTERVAL_SECONDS)
                states = self._gather(self._state)
                self._all_done = all(state == "done" for state in states)
                if failures := {rank: state for rank, state in enumerate(states) if isinstance(state, Failure)}:
                    self._end(failures)

    def _end(self, failures: dict[int, Failure]) -> NoReturn:
        rank, first = next(iter(failures.items()))
        if self._rank == 0:
            log.error("%s%s", f"Rank {rank}: " if rank else "", first.message)
        # A launcher ends all ranks when the first exits, so none may before rank 0 has spoken.
        self._gather(self._state)
        self._reported = first
        self._abort(first.exit_code, True)
