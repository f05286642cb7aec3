"""The watchdog's own process. It is run as a script with a rank's process id, and imports only the standard library.

Each line of its input is a note, which replaces the last: how many seconds the next may take, and what to say if that
is late or the rank is gone.
"""

import json
import os
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

TICK_SECONDS = 0.5


class Watcher:
    def __init__(self, rank_pid: int) -> None:
        self.rank_pid = rank_pid
        self.terminated = False
        signal.signal(signal.SIGTERM, self._pass_on)
        for shared_by_the_group in {"SIGINT", "SIGUSR1", "SIGUSR2"} & vars(signal).keys():
            signal.signal(getattr(signal, shared_by_the_group), signal.SIG_IGN)
        self._input = queue.SimpleQueue[bytes]()  # filled by a thread, as Windows has no `select` for pipes
        threading.Thread(target=self._read, daemon=True).start()

    def watch(self) -> None:
        note, late = self._last_note()
        if late:
            if note["if_late"]:
                self._say(note["if_late"], note["log_file"])
                if hasattr(signal, "SIGUSR2"):
                    self._signal(signal.SIGUSR2)  # it prints its stack, if it still can
                    time.sleep(TICK_SECONDS)
            self._signal(getattr(signal, "SIGKILL", signal.SIGTERM))  # on Windows, no process can catch the second
        elif note.get("if_dead") and not self.terminated:
            self._say(note["if_dead"], note["log_file"])

    def _last_note(self) -> tuple[dict[str, Any], bool]:
        """Read notes until the rank is gone, late or has dismissed us, and say whether it is late."""
        note: dict[str, Any] = {}
        unread, silence = b"", 0.0
        while not (note.get("patience") and silence > note["patience"]):
            try:
                received = self._input.get(timeout=TICK_SECONDS)
            except queue.Empty:
                silence += TICK_SECONDS  # not the clock's time, which also passes while the whole job is suspended
                continue
            *lines, unread = (unread + received).split(b"\n")
            note, silence = json.loads(lines[-1]) if lines else note, 0
            if not received or (note and not note["patience"] and not note["if_dead"]):
                return note, False
        return note, True

    def _read(self) -> None:
        while received := os.read(0, 1 << 16):
            self._input.put(received)
        self._input.put(b"")

    def _pass_on(self, *_: object) -> None:
        if os.getppid() == self.rank_pid:
            self.terminated = True  # the launcher is ending the job, so this rank is not the cause
            self._signal(signal.SIGTERM)  # where /bin/sh is bash, horovodrun signals only its children

    @staticmethod
    def _say(message: str, log_file: str | None) -> None:
        line = f"error: {message}\n".encode(errors="backslashreplace")
        with suppress(OSError):  # the launcher may be gone too
            os.write(2, line)
        if log_file:
            with suppress(OSError), open(log_file, "ab") as file:  # on a full disk, the rank must still be ended
                file.write(line)

    def _signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.rank_pid, number)


if __name__ == "__main__":
    Watcher(int(sys.argv[1])).watch()
