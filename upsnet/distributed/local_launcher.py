"""Starting several ranks on this host, for `upsnet train --devices N`.

Unlike torchrun, it adds no traceback to a rank's message, passes its exit code on, and waits while the ranks save.
"""

import ctypes
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from upsnet.plugins import child_environment

GRACE_SECONDS = 15  # for the other ranks to end by themselves once one has failed
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def run_ranks(command: Sequence[str], size: int) -> int:
    """Run `command` as each of `size` ranks, and return the job's exit code."""
    ranks: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    before = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    with tempfile.TemporaryDirectory(prefix="upsnet-") as folder:
        try:
            ranks.extend(_start(command, rank, size, Path(folder)) for rank in range(size))
            return _wait(ranks)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
            for number, handler in before.items():
                signal.signal(number, handler)


def _start(command: Sequence[str], rank: int, size: int, folder: Path) -> subprocess.Popen[bytes]:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    environment = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", **child_environment()}
    environment |= {name: str(value) for name, value in place.items()} | {"UPSNET_RENDEZVOUS": str(folder / "store")}
    # In a session of its own, a rank gets each Ctrl-C once, from us.
    return subprocess.Popen(command, env=environment, start_new_session=True, preexec_fn=_stop_with_parent)


def _stop_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _wait(ranks: list[subprocess.Popen[bytes]]) -> int:
    """The exit code of the first rank to fail, as a shell would give it, or else 0."""
    failed, deadline = 0, float("inf")
    while True:
        codes = [rank.poll() for rank in ranks]
        if not failed and (failed := next(filter(None, codes), 0)):
            deadline = time.monotonic() + GRACE_SECONDS
        if None not in codes or time.monotonic() > deadline:
            return failed if failed >= 0 else 128 - failed
        time.sleep(0.1)
