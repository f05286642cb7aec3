"""What `upsnet.train` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class TrainingResult:
    folder: Path
    """The run's folder."""
    weights: Path
    """Its `model.safetensors`."""
    metrics: dict[str, Any] = field(repr=False)
    """What `eval/metrics.json` holds. It is empty if the model was not evaluated."""
    finished: bool = True
    """False if the run was stopped on request. Training again resumes it."""
