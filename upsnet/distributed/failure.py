"""An exception as it travels between ranks: a message and an exit code."""

import traceback
from dataclasses import dataclass

from upsnet.errors import DivergedError, InputError, UpsnetError, with_remedy


class RankLost(Exception):
    """The set of ranks broke or changed, so that no collective can complete."""


@dataclass(frozen=True)
class Failure:
    message: str
    exit_code: int

    @classmethod
    def of(cls, error: BaseException, memory_advice: str) -> "Failure":
        """What the user is told. Only an error that we did not foresee gets a traceback."""
        error = with_remedy(error, memory_advice)
        if isinstance(error, UpsnetError):
            return cls(str(error), error.exit_code)
        if isinstance(error, KeyboardInterrupt):
            return cls("Interrupted.", 130)
        if isinstance(error, RankLost):
            return cls(f"Another rank has ended or cannot be reached. Run again to resume. ({error.__cause__})", 1)
        return cls("".join(traceback.format_exception(error)).rstrip(), 1)

    def as_error(self) -> UpsnetError:
        """The error to raise on a rank that has only heard of the failure."""
        kinds = {kind.exit_code: kind for kind in (InputError, DivergedError)}
        return kinds.get(self.exit_code, UpsnetError)(self.message)
