"""Requests to stop, which the loop honours between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from upsnet.errors import UpsnetError

SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)


class Stopped(Exception):
    """The run was asked to save and exit, and has."""


class Interrupted(UpsnetError):
    """A signal ended the run early, and the exit code says so as a shell would."""

    def __init__(self, message: str, number: signal.Signals) -> None:
        super().__init__(message)
        self.exit_code = 128 + number


class StopRequests:
    def __init__(self) -> None:
        self.received: signal.Signals | None = None

    @contextmanager
    def listening(self, *numbers: signal.Signals) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._receive) for number in numbers if on_main_thread}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _receive(self, number: int, _: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.received = signal.Signals(number)
