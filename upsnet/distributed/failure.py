"""Failures, and the heartbeat that carries one rank's failure to the others, whatever they are doing."""

import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from upsnet.errors import DivergedError, InputError, UpsnetError, with_remedy

INTERVAL_SECONDS = 0.5


class RankLost(Exception):
    """The set of ranks broke or changed, so that no collective can complete."""


@dataclass(frozen=True)
class Failure:
    """An exception in the form in which it travels between ranks."""

    message: str
    exit_code: int

    @classmethod
    def of(cls, error: BaseException, memory_advice: str) -> "Failure":
        """Describe an exception for the user. Only one that we did not foresee gets a traceback."""
        error = with_remedy(error, memory_advice)
        if isinstance(error, UpsnetError):
            return cls(str(error), error.exit_code)
        if isinstance(error, KeyboardInterrupt):
            return cls("Interrupted.", 130)
        if isinstance(error, RankLost):
            return cls(f"Another rank has ended or cannot be reached. Run again to resume. ({error.__cause__})", 1)
        return cls("".join(traceback.format_exception(error)).rstrip(), 1)

    def as_error(self) -> UpsnetError:
        """Return the error to raise on a rank that has only heard of the failure."""
        kinds = {kind.exit_code: kind for kind in (InputError, DivergedError)}
        return kinds.get(self.exit_code, UpsnetError)(self.message)


State = Failure | Literal["working", "waiting", "done"]


class Heartbeat:
    """A thread that exchanges this rank's state with all others twice a second, through `gather`.

    When a rank has failed, all learn of the first failure. Each then calls `report`, and `end` once all have done so.
    That lets rank 0 print the failure, once, before any rank exits.
    """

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
        """Wait up to `within` seconds for the thread, which stops when all are done, or one has failed or is lost."""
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
