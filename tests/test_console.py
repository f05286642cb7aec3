import io
import logging
import sys

import pytest
from rich.table import Table
from rich.text import Text

from upsnet import console

NASTY = "a\x1b]0;title\x07\x9b2J\r\udcff\u202e[red]\u732b"
SPELT = "a\\x1b]0;title\\x07\\x9b2J\\x0d\\xff\\u202e[red]\u732b"
log = logging.getLogger("upsnet.example")


@pytest.fixture(autouse=True)
def logger(monkeypatch):
    """The package's logger as a fresh process has it."""
    logger = logging.getLogger("upsnet")
    level = logger.level
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(console.console, "quiet", False)
    logger.setLevel(logging.NOTSET)
    yield logger
    logger.setLevel(level)


def test_off_a_terminal_progress_is_plain_lines(monkeypatch, capsys):
    console.configure_logging()
    for seconds, visible, lines in ((0, True, 3), (0, False, 0), (60, True, 0)):
        monkeypatch.setattr(console, "SECONDS_BETWEEN_LINES", seconds)
        with console.progress(8, "[red]Work", completed=5, visible=visible) as bar:
            for _ in range(3):
                bar.advance(note="loss 1.5")
        shown = capsys.readouterr().err.splitlines()
        assert len(shown) == lines
        assert not shown or shown[-1] == "[red]Work  8/8  ETA 0:00:00  loss 1.5"


def test_users_text_stays_text_in_logs_tables_and_bars(monkeypatch, capsys):
    monkeypatch.setattr(console, "SECONDS_BETWEEN_LINES", 0)
    table = Table(NASTY, "other")
    table.add_row(NASTY, "x")
    with console.reporting():
        log.warning("%s", NASTY)
        console.console.print(table)
        console.console.print(Text(NASTY))
        with console.progress(2, NASTY) as bar:
            bar.advance(note=NASTY)
    out, err = capsys.readouterr()
    assert (out.count(SPELT), err.count(SPELT)) == (2, 3)
    assert (out + err).replace("\n", "").isprintable()
    assert len({len(line) for line in out.splitlines() if SPELT in line}) == 1


def test_a_bar_in_a_terminal_shows_names_as_text(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(console, "_messages", console._TextConsole(stderr=True))
    with console.progress(2, NASTY) as bar, console.progress(1, "inner"):
        bar.advance(2)
    shown = capsys.readouterr().err
    assert SPELT in shown and "2/2" in shown and "\x1b]0" not in shown


def test_a_terminal_that_lacks_a_letter_gets_its_code(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    console.console.print("\u732b")
    assert sys.stdout.buffer.getvalue() == b"\\u732b\n"


@pytest.mark.parametrize("caller", ["nothing", "terminal", "verbose terminal", "file", "quiet"])
def test_reporting_shows_each_line_once_and_leaves_logging_as_it_was(logger, monkeypatch, capsys, caller):
    file = io.StringIO()
    theirs = [] if caller == "nothing" else [logging.StreamHandler(file if caller == "file" else sys.stderr)]
    monkeypatch.setattr(logging.root, "handlers", theirs)
    monkeypatch.setattr(logging.root, "level", logging.INFO if "verbose" in caller else logging.WARNING)
    logger.setLevel(logging.WARNING if caller == "quiet" else logging.NOTSET)
    before = (logger.level, logger.propagate, list(logger.handlers))
    with pytest.raises(KeyError), console.reporting(), console.reporting():
        assert log.isEnabledFor(logging.INFO)  # for a run's own log file
        log.info("news")
        log.warning("trouble")
        raise KeyError
    shown = capsys.readouterr().err
    assert (shown.count("news"), shown.count("trouble")) == (caller != "quiet", 1)
    assert file.getvalue() == ("trouble\n" if caller == "file" else "")
    assert (logger.level, logger.propagate, logger.handlers) == before


def test_in_a_real_kernel_a_bar_is_one_output_however_long_it_runs():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    cell = """
import logging
from upsnet import console
console.SECONDS_BETWEEN_NOTEBOOK_UPDATES = 0
with console.reporting(), console.progress(20, "<b>Training") as bar:
    logging.getLogger("upsnet.example").info("news")
    for step in range(20):
        with console.progress(1, "Validating") as inner:
            inner.advance()
        bar.advance(note="loss 1.5")
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    nbclient.NotebookClient(notebook, timeout=300, startup_timeout=300).execute()
    bar, line = notebook.cells[0].outputs
    assert '<progress value="20" max="20">' in bar.data["text/html"] and "&lt;b&gt;Training" in bar.data["text/html"]
    assert "Validating" not in bar.data["text/plain"] and line.text == "news\n"


def test_a_log_whose_reader_has_gone_does_not_end_the_process(monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stderr", Closed())
    monkeypatch.setattr(console, "_messages", console._TextConsole(stderr=True))
    console.show("news")
    assert console._messages.quiet
