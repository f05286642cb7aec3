"""The terminal: results go to standard output; the log and progress go to standard error."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10.0
PIPE_WIDTH = 160  # a log file has no right edge to wrap tables at


def _console(*, stderr: bool) -> Console:
    # Markup is off so that a class called `[bold]` stays text. Style with `rich.text.Text` or `style=`.
    result = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = PIPE_WIDTH
    return result


console = _console(stderr=False)
_messages = _console(stderr=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text, style = self.format(record), None
        if record.levelno >= logging.WARNING:
            text = f"{record.levelname.lower()}: {text}"
            style = "yellow" if record.levelno == logging.WARNING else "red"
        try:
            _messages.print(text, style=style, soft_wrap=True)
        except OSError:  # a full disk under a redirected log must not end a run
            self.handleError(record)


def configure_logging(level: int = logging.INFO) -> None:
    """Show the package's log from `level` up. Calling it again only changes the level."""
    logger = logging.getLogger("upsnet")
    logger.setLevel(logging.INFO)
    logger.handlers = [handler for handler in logger.handlers if not isinstance(handler, _Handler)]
    logger.addHandler(_Handler(level))


class Bar:
    """Counts work. Off a terminal it logs a plain line now and then."""

    def __init__(self, display: Progress, total: int | None, description: str, completed: int, plain: bool) -> None:
        self._display, self._plain = display, plain
        self._id = display.add_task(description, total=total, completed=completed, note="")
        self._last_line = time.monotonic()

    def advance(self, count: int = 1, note: str | None = None) -> None:
        self.update(int(self._display.tasks[0].completed) + count, note)

    def update(self, completed: int, note: str | None = None, total: int | None = None) -> None:
        """Set the count, and perhaps the text after the bar and a new total."""
        task = self._display.tasks[0]
        self._display.update(
            self._id, completed=completed, total=total, note=task.fields["note"] if note is None else note
        )
        if self._plain and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            count = str(completed) if task.total is None else f"{completed}/{task.total:.0f}"
            left = "" if task.time_remaining is None else f"ETA {timedelta(seconds=round(task.time_remaining))}"
            log.info("%s", "  ".join(filter(None, [task.description, count, left, task.fields["note"]])))


@contextmanager
def progress(total: int | None, description: str, *, completed: int = 0, visible: bool = True) -> Iterator[Bar]:
    """A bar with an ETA. `visible=False` silences it, for ranks other than the first."""
    live = visible and _messages.is_interactive
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False, table_column=Column(no_wrap=False)),
        console=_messages,
        refresh_per_second=2,
        speed_estimate_period=300,
        redirect_stdout=console.is_terminal,  # piped results must stay in their pipe
        disable=not live,
    )
    bar = Bar(display, total, description, completed, plain=visible and not live)
    if live:
        with display:
            yield bar
    else:
        yield bar
