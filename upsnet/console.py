"""The terminal or notebook: results go to standard output; the log and progress go to standard error."""

import html
import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.segment import Segment
from rich.table import Column
from rich.text import Text

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10.0
SECONDS_BETWEEN_NOTEBOOK_UPDATES = 1.0
PIPE_WIDTH = 160  # a log file has no right edge to wrap tables at
# Control characters other than tab and line feed, marks that reorder or break a line, and bytes that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""Spell out whatever a terminal would obey, or UTF-8 cannot hold, like `\x1b`. Line breaks are kept."""
    return _UNPRINTABLE.sub(_spelt_out, text)


def _spelt_out(match: re.Match[str]) -> str:
    code = ord(match[0])
    if 0xDC80 <= code <= 0xDCFF:  # how Python holds a stray byte of a file name
        code -= 0xDC00
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"


def in_notebook() -> bool:
    """Check whether this process is a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class _TextConsole(Console):
    """A console on which users' text stays text. Style with `rich.text.Text` or `style=`, as markup is off."""

    def __init__(self, *, stderr: bool) -> None:
        # In a notebook, rich would make a separate HTML output of every line.
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False, force_jupyter=False)
        if not self.is_terminal or in_notebook():
            self.width = PIPE_WIDTH

    def render_str(self, text: str, **options: Any) -> Text:
        """Escape a string before it is measured, so that tables stay aligned."""
        return super().render_str(self._escaped(text), **options)

    def render(self, *arguments: Any, **options: Any) -> Iterable[Segment]:
        """Escape whatever did not come as a plain string."""
        for segment in super().render(*arguments, **options):
            yield segment if segment.control else Segment(self._escaped(segment.text), segment.style)

    def on_broken_pipe(self) -> None:
        """Fall silent when the reader has gone, as after `| head`. Rich would exit, even from a run or a notebook."""
        self.quiet = True

    def _escaped(self, text: str) -> str:
        return printable(text).encode(self.encoding, "backslashreplace").decode(self.encoding)


console = _TextConsole(stderr=False)
_messages = _TextConsole(stderr=True)


def show(text: str, style: str | None = None) -> None:
    """Write a line to standard error, if it takes one: a full disk under a redirected log must not end a run."""
    with suppress(OSError):
        _messages.print(text, style=style, soft_wrap=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text, style = self.format(record), None
        if record.levelno >= logging.WARNING:
            text = f"{record.levelname.lower()}: {text}"
            style = "yellow" if record.levelno == logging.WARNING else "red"
        show(text, style)


class _GuestHandler(_Handler):
    """Stands in for propagation: the caller's handlers get what they would have got, and no line shows twice."""

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__(logger.level)
        self._their_level = logger.getEffectiveLevel()
        self._own = list(logger.handlers)
        self._inherited = list(logging.root.handlers) if logger.propagate else []

    def emit(self, record: logging.LogRecord) -> None:
        inherited = [h for h in self._inherited if record.levelno >= max(h.level, self._their_level)]
        for handler in inherited:
            handler.handle(record)
        served = inherited + [handler for handler in self._own if record.levelno >= handler.level]
        if not any(getattr(handler, "stream", None) in (sys.stdout, sys.stderr) for handler in served):
            super().emit(record)


def configure_logging(level: int = logging.INFO) -> None:
    """Show the package's log from `level` up, for the rest of the process. Calling it again only changes the level."""
    logger = logging.getLogger("upsnet")
    logger.setLevel(logging.INFO)
    logger.handlers = [handler for handler in logger.handlers if not isinstance(handler, _Handler)]
    logger.addHandler(_Handler(level))


@contextmanager
def reporting() -> Iterator[None]:
    """Show the package's log for the length of a call from Python, and then leave logging as it was.

    A caller who has set the level of the logger `upsnet` to `WARNING` sees only warnings, and no bars. A run's own log
    file still gets every line.
    """
    logger = logging.getLogger("upsnet")
    if any(isinstance(handler, _Handler) for handler in logger.handlers):
        yield
        return
    level, propagate, handler = logger.level, logger.propagate, _GuestHandler(logger)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.handlers = [other for other in logger.handlers if not isinstance(other, _Handler)]
        logger.setLevel(level)
        logger.propagate = propagate


def draws_bars() -> bool:
    """Check whether `progress` draws a bar here, in a terminal or a notebook. Elsewhere it logs a line now and then."""
    handlers = logging.getLogger("upsnet").handlers
    silenced = any(isinstance(handler, _Handler) and handler.level > logging.INFO for handler in handlers)
    return not silenced and (in_notebook() or _messages.is_interactive)


class Bar:
    """Counts work, and estimates the time that is left."""

    def __init__(self, display: Progress, total: int | None, description: str, completed: int) -> None:
        self._display = display
        self._id = display.add_task(_one_line(description), total=total, completed=completed, note="")
        self._task = display.tasks[0]
        self._report: Callable[[], None] | None = None
        self._interval = self._reported = 0.0

    def advance(self, count: int = 1, note: str | None = None) -> None:
        self.update(int(self._task.completed) + count, note)

    def update(self, completed: int, note: str | None = None, total: int | None = None) -> None:
        """Set the count, and perhaps the text after the bar and a new total."""
        note = self._task.fields["note"] if note is None else _one_line(note)
        self._display.update(self._id, completed=completed, total=total, note=note)
        if self._report and time.monotonic() - self._reported >= self._interval:
            self._reported = time.monotonic()
            self._report()

    def report_every(self, seconds: float, report: Callable[[], None]) -> None:
        """Call `report` on an update, if that many seconds have passed since the last call."""
        self._interval, self._report, self._reported = seconds, report, time.monotonic()

    def as_text(self) -> str:
        task = self._task
        count = f"{task.completed:.0f}" if task.total is None else f"{task.completed:.0f}/{task.total:.0f}"
        left = "" if task.time_remaining is None else f"ETA {timedelta(seconds=round(task.time_remaining))}"
        return "  ".join(filter(None, [task.description, count, left, task.fields["note"]]))

    def as_html(self) -> str:
        value = f' value="{self._task.completed:.0f}" max="{self._task.total:.0f}"' if self._task.total else ""
        return f"<div><progress{value}></progress> <code>{html.escape(self.as_text())}</code></div>"


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


class _NotebookBars:
    """One output of a cell, redrawn in place. A bar inside another shares it, so validations do not pile up."""

    def __init__(self) -> None:
        self._bars: list[Bar] = []
        self._handle: Any = None

    @contextmanager
    def showing(self, bar: Bar) -> Iterator[None]:
        self._bars.append(bar)
        bar.report_every(SECONDS_BETWEEN_NOTEBOOK_UPDATES, self._draw)
        try:
            self._draw()
            yield
        finally:
            self._draw()
            self._bars.remove(bar)
            if not self._bars:
                self._handle = None

    def _draw(self) -> None:
        from IPython.display import display

        content = {
            "text/plain": "\n".join(bar.as_text() for bar in self._bars),
            "text/html": "".join(bar.as_html() for bar in self._bars),
        }
        if self._handle is None:
            self._handle = display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)


_notebook_bars = _NotebookBars()


@contextmanager
def progress(total: int | None, description: str, *, completed: int = 0, visible: bool = True) -> Iterator[Bar]:
    """Yield a bar with an ETA. `visible=False` silences it, for ranks other than the first."""
    drawn = visible and draws_bars()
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
        disable=not drawn or in_notebook(),
    )
    bar = Bar(display, total, description, completed)
    with ExitStack() as stack:
        if drawn:
            stack.enter_context(_notebook_bars.showing(bar) if in_notebook() else display)
        elif visible:
            bar.report_every(SECONDS_BETWEEN_LINES, lambda: log.info("%s", bar.as_text()))
        yield bar
