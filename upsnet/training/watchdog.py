"""A small process beside each rank, which speaks for it when it crashes and ends it when it hangs.

A thread could do neither: it dies in an abort, and stands still while C code holds the interpreter. The rank sends a
note whenever it starts on something. The watcher is this file run as a script, so it imports only the standard library.
"""

import faulthandler
import json
import multiprocessing
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

SLOW_WORK_SECONDS = 1800  # the least that start-up and evaluation are given: they may download, index or compute AP
TICK_SECONDS = 0.5


class Watchdog:
    def __init__(self) -> None:
        self.rank = 0
        self.timeout: float | None = None
        self.log_file: Path | None = None
        self.patience: float | None = None  # seconds that the present activity may take
        self._activity = "starting"
        faulthandler.enable(file=2, all_threads=False)
        faulthandler.register(signal.SIGUSR2, file=2, all_threads=False)
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid())]
        self._watcher = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)

    def note(self, activity: str, *, slow: bool = False) -> None:
        """Restart the clock. `activity` completes the sentence "Rank 3 died while ..."."""
        self._activity = activity
        self.patience = self.timeout and max(self.timeout, SLOW_WORK_SECONDS if slow else 0)
        self._send(activity)

    def renew(self) -> None:
        """The present activity has made progress."""
        self._send(self._activity)

    def note_waiting(self) -> None:
        self._send(f"waiting for the other ranks after {self._activity}")

    def dismiss(self) -> None:
        """The rank ends in good order, or has said why not."""
        self._send(None)
        assert self._watcher.stdin
        self._watcher.stdin.close()
        self._watcher.wait()

    def _send(self, activity: str | None) -> None:
        note = {
            "who": f"Rank {self.rank} (process {os.getpid()} on {socket.gethostname()})",
            "activity": activity,
            "patience": self.patience,
            "log_file": self.log_file and str(self.log_file),
            "workers": [worker.pid for worker in multiprocessing.active_children() if worker.name == "upsnet-loader"],
        }
        assert self._watcher.stdin
        with suppress(BrokenPipeError, ValueError):  # a watcher that was killed or dismissed is no reason to stop
            self._watcher.stdin.write(json.dumps(note).encode() + b"\n")


class _Watcher:
    def __init__(self, rank_pid: int) -> None:
        self.rank_pid = rank_pid
        self.terminated = False
        signal.signal(signal.SIGTERM, self._pass_on)
        for shared_by_the_group in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(shared_by_the_group, signal.SIG_IGN)

    def watch(self) -> None:
        note, hung = self._last_note()
        if hung:
            self._say(note, f"made no progress for {note['patience']:g} s (`train.timeout`) while {note['activity']}.")
            self._signal(self.rank_pid, signal.SIGUSR2)  # it prints its stack, if it still can
            time.sleep(TICK_SECONDS)
        elif note.get("activity") and not self.terminated:
            advice = "If memory ran out, lower `train.images_per_pass`, `data.sizes` or `data.workers`."
            self._say(note, f"crashed or was killed while {note['activity']}. {advice}")
        for pid in [*note.get("workers", []), *[self.rank_pid] * hung]:
            self._signal(pid, signal.SIGKILL)

    def _last_note(self) -> tuple[dict[str, Any], bool]:
        """Read notes until the rank is gone or overdue, and say whether it is overdue."""
        note: dict[str, Any] = {}
        unread, silence = b"", 0.0
        while not (note.get("patience") and silence > note["patience"]):
            if not select.select([0], [], [], TICK_SECONDS)[0]:
                silence += TICK_SECONDS  # not the clock's time, which also passes while the whole job is suspended
            elif received := os.read(0, 1 << 16):
                *lines, unread = (unread + received).split(b"\n")
                note, silence = json.loads(lines[-1]) if lines else note, 0
                if note.get("activity", "") is None:
                    return note, False
            else:
                return note, False
        return note, True

    def _pass_on(self, *_: object) -> None:
        if os.getppid() == self.rank_pid:
            self.terminated = True  # the launcher is ending the job, so this rank is not the cause
            self._signal(self.rank_pid, signal.SIGTERM)  # where /bin/sh is bash, horovodrun signals only its children

    @staticmethod
    def _say(note: dict[str, Any], what: str) -> None:
        line = f"error: {note['who']} {what}\n"
        with suppress(BrokenPipeError):  # the launcher may be gone too
            os.write(2, line.encode(errors="backslashreplace"))
        if note["log_file"]:
            with open(note["log_file"], "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(line)

    @staticmethod
    def _signal(pid: int, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


if __name__ == "__main__":
    _Watcher(int(sys.argv[1])).watch()
