"""Which launcher started this process, as far as its environment tells."""

import importlib.util
import os
import time
from dataclasses import dataclass
from typing import Literal

from upsnet.errors import InputError

Kind = Literal["gloo", "mpi", "torchrun", "none"]
# The variables for size and rank. An inner launcher comes before the scheduler that it may run under.
_VARIABLES: list[tuple[Kind, str, str]] = [
    ("gloo", "HOROVOD_SIZE", "HOROVOD_RANK"),
    ("mpi", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("torchrun", "WORLD_SIZE", "RANK"),
    ("mpi", "PMI_SIZE", "PMI_RANK"),
    ("mpi", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
]
_TURN_SECONDS = 10


@dataclass(frozen=True)
class Launcher:
    kind: Kind = "none"
    size: int = 1
    rank: int = 0
    elastic: bool = False

    @classmethod
    def detect(cls) -> "Launcher":
        for kind, size, rank in _VARIABLES:
            if os.environ.get(size, "").isdigit() and os.environ.get(rank, "").isdigit():
                return cls(kind, int(os.environ[size]), int(os.environ[rank]), os.environ.get("HOROVOD_ELASTIC") == "1")
        return cls()

    @property
    def alone(self) -> bool:
        return self.size == 1 and not self.elastic

    def check(self) -> None:
        """Refuse a start whose processes could not find each other."""
        if self.kind == "torchrun" and (self.size > 1 or "TORCHELASTIC_RUN_ID" in os.environ):
            raise self.refusal(
                "torchrun started this process (WORLD_SIZE and RANK are set), but upsnet's ranks talk through Horovod. "
                f"Start it with `horovodrun -np {self.size}` or `mpirun -np {self.size}`."
            )
        if not self.alone and importlib.util.find_spec("horovod") is None:
            raise self.refusal(
                f"{self.size} processes were started, but Horovod is not installed, so each would work alone. "
                "Run `make horovod`, or start one process."
            )

    def refusal(self, message: str) -> InputError:
        """With no way to agree on who speaks, the others wait for the launcher to end them once rank 0 has."""
        if self.rank > 0:
            time.sleep(_TURN_SECONDS)
        return InputError(message)
