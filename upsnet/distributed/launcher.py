"""Which launcher started this process, as far as its environment tells. It needs no torch."""

import importlib.util
import os
import time
from dataclasses import dataclass
from typing import Literal

from upsnet.errors import InputError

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


@dataclass(frozen=True)
class Launcher:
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
        """The error to raise before the ranks have met. All but rank 0 wait first, so that it is shown once."""
        if self.rank > 0:
            time.sleep(_TURN_SECONDS)
        return InputError(message)
