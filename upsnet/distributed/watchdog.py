"""A small process beside each rank, which speaks for it when it crashes and ends it when it hangs.

A thread could do neither: it dies in an abort, and stands still while C code holds the interpreter. The rank sends a
note whenever it starts on something, and `watcher.py` reads them.
"""

import faulthandler
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from upsnet.console import printable

SLOW_WORK_SECONDS = 1800  # the least that start-up, saving and evaluation get: they may download, index or compute AP


class Watchdog:
    """The rank's side of the watchdog. Without `may_kill` it only reports a crash, and installs no signal handler."""

    def __init__(self, rank: int, *, may_kill: bool) -> None:
        self.rank, self._may_kill = rank, may_kill
        self.timeout: float | None = None
        self.log_file: Path | None = None
        self.patience: float | None = None  # seconds that the present activity may take
        self._activity, self._has_deadline = "starting", False
        self._enabled_faulthandler = may_kill and not faulthandler.is_enabled()
        if self._enabled_faulthandler:
            faulthandler.enable(file=2, all_threads=False)
        self._shows_stack = may_kill and hasattr(signal, "SIGUSR2")
        if self._shows_stack:
            faulthandler.register(signal.SIGUSR2, file=2, all_threads=False)
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("watcher.py")), str(os.getpid())]
        self._watcher = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)

    def note(self, activity: str, *, slow: bool = False) -> None:
        """Restart the clock for a new activity, which completes the sentence "Rank 3 died while ...".

        A `slow` activity gets at least `SLOW_WORK_SECONDS`.
        """
        self._activity, self._has_deadline = activity, False
        self.patience = self.timeout and max(self.timeout, SLOW_WORK_SECONDS if slow else 0)
        self.renew()

    def renew(self) -> None:
        """Restart the clock, as the present activity has made progress."""
        self._expect_progress(self._activity)

    def note_waiting(self) -> None:
        """Restart the clock, as the delay is another rank's."""
        self._expect_progress(f"waiting for the other ranks after {self._activity}")

    def set_deadline(self, seconds: float, message: str) -> None:
        """End the rank with this message unless `note` is called in time, whatever the timeout."""
        self._has_deadline = True
        self._send(seconds, if_late=f"gives up. {message}", if_dead=f"crashed. {message}")

    def expect_end(self, seconds: float) -> None:
        """End the rank without a message, unless it exits or dismisses the watcher within `seconds`."""
        self._has_deadline = True
        self._send(seconds)

    def dismiss(self) -> None:
        """Stop the watcher, because the rank is ending normally or has already reported its error."""
        self._send(None)
        assert self._watcher.stdin
        self._watcher.stdin.close()
        self._watcher.wait()

    def close(self) -> None:
        self.dismiss()
        if self._shows_stack:
            faulthandler.unregister(signal.SIGUSR2)
        if self._enabled_faulthandler:
            faulthandler.disable()

    def _expect_progress(self, activity: str) -> None:
        if not self._has_deadline:
            advice = "If memory ran out, lower `train.images_per_pass`, `data.sizes` or `data.workers`."
            self._send(
                self.patience,
                if_late=f"made no progress for {self.patience or 0:g} s (`train.timeout`) while {activity}.",
                if_dead=f"crashed or was killed while {activity}. {advice}",
            )

    def _send(self, patience: float | None, if_late: str = "", if_dead: str = "") -> None:
        who = f"Rank {self.rank} (process {os.getpid()} on {socket.gethostname()})"
        note = {
            "patience": patience if self._may_kill else None,
            "if_late": if_late and printable(f"{who} {if_late}"),
            "if_dead": if_dead and printable(f"{who} {if_dead}"),
            "log_file": self.log_file and str(self.log_file),
        }
        assert self._watcher.stdin
        with suppress(BrokenPipeError, ValueError):  # a watcher that was killed or dismissed is no reason to stop
            self._watcher.stdin.write(json.dumps(note).encode() + b"\n")
