"""Signals as requests to stop, which the loop honours between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from upsnet.errors import UpsnetError

SIGUSR1: signal.Signals | None = getattr(signal, "SIGUSR1", None)  # Windows has none


class Interrupted(UpsnetError):
    """A signal ended the run early. The exit code is 128 plus its number, as in a shell."""

    def __init__(self, message: str, number: signal.Signals) -> None:
        super().__init__(message)
        self.signal, self.exit_code = number, 128 + number


class StopRequests:
    """Remembers the last signal that was received."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None

    @contextmanager
    def listening(self, *numbers: signal.Signals | None) -> Iterator[None]:
        """Handle these signals during a block. Outside the main thread this does nothing."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        ours = [number for number in filter(None, numbers) if on_main_thread and signal.getsignal(number) is not None]
        before = {number: signal.signal(number, self._receive) for number in ours}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _receive(self, number: int, _: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.received = signal.Signals(number)
