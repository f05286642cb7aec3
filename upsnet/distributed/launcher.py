"""Which launcher started this process, and our own launcher for `upsnet train --devices N`. Neither needs torch."""

import ctypes
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from upsnet.errors import InputError
from upsnet.plugins import child_environment

Kind = Literal["gloo", "mpi", "torch", "none"]  # the first two are Horovod's
# A variable that marks the launcher, and those for size and rank. An inner launcher comes before any it may run under.
_VARIABLES: list[tuple[Kind, str, str, str]] = [
    ("torch", "TORCHELASTIC_RUN_ID", "WORLD_SIZE", "RANK"),
    ("torch", "UPSNET_RENDEZVOUS", "WORLD_SIZE", "RANK"),
    ("gloo", "HOROVOD_SIZE", "HOROVOD_SIZE", "HOROVOD_RANK"),
    ("mpi", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("torch", "WORLD_SIZE", "WORLD_SIZE", "RANK"),
    ("mpi", "PMI_SIZE", "PMI_SIZE", "PMI_RANK"),
    ("mpi", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
]
_TURN_SECONDS = 10
WITHOUT_HOROVOD = "start the ranks with `torchrun` or `upsnet train --devices N`, which need nothing compiled"
GRACE_SECONDS = 15  # for the other ranks to end by themselves once one has failed
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h


@dataclass(frozen=True)
class Launcher:
    """How this process was started, as far as its environment tells."""

    kind: Kind = "none"
    size: int = 1
    rank: int = 0
    elastic: bool = False

    @classmethod
    def detect(cls) -> "Launcher":
        for kind, mark, size, rank in _VARIABLES:
            if mark in os.environ and os.environ.get(size, "").isdigit() and os.environ.get(rank, "").isdigit():
                elastic = kind == "gloo" and os.environ.get("HOROVOD_ELASTIC") == "1"
                return cls(kind, int(os.environ[size]), int(os.environ[rank]), elastic)
        return cls()

    @property
    def alone(self) -> bool:
        return self.size == 1 and not self.elastic

    def check(self) -> None:
        """Refuse a start whose processes could not find each other."""
        if self.alone:
            return
        if self.kind == "torch":
            if "UPSNET_RENDEZVOUS" not in os.environ and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
                raise self.refusal(
                    f"WORLD_SIZE is {self.size}, but MASTER_ADDR and MASTER_PORT do not say where the processes meet. "
                    "Start them with `torchrun`, or unset WORLD_SIZE and RANK."
                )
        elif importlib.util.find_spec("horovod") is None:
            raise self.refusal(
                f"{self.size} processes were started, but Horovod is not installed, so each would work alone. "
                f"Run `make horovod`, or {WITHOUT_HOROVOD}."
            )

    def refusal(self, message: str) -> InputError:
        """Return an error to raise before the ranks have met. All but rank 0 wait first, so that it is shown once."""
        if self.rank > 0:
            time.sleep(_TURN_SECONDS)
        return InputError(message)


def run_ranks(command: Sequence[str], size: int) -> int:
    """Run `command` as each of `size` ranks on this host, and return the job's exit code.

    Unlike torchrun, this adds no traceback to a rank's message, passes its exit code on, and waits while the ranks
    save.
    """
    if not hasattr(os, "fork"):
        raise InputError("`--devices` needs Linux or another Unix. Leave it out, to work in one process.")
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
    """Wait for the ranks. Return the exit code of the first to fail, as a shell would give it, or else 0."""
    failed, deadline = 0, float("inf")
    while True:
        codes = [rank.poll() for rank in ranks]
        if not failed and (failed := next(filter(None, codes), 0)):
            deadline = time.monotonic() + GRACE_SECONDS
        if None not in codes or time.monotonic() > deadline:
            return failed if failed >= 0 else 128 - failed
        time.sleep(0.1)
