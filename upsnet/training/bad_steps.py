"""The records of skipped steps, which `upsnet replay` reruns."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from upsnet.config import Config
from upsnet.config.loading import config_from_tree
from upsnet.errors import InputError
from upsnet.storage.atomic import remove_partial_files, write_text
from upsnet.storage.integrity import tensor_checksum, with_checksum
from upsnet.storage.migrations import current_version, read_record
from upsnet.training.state import TrainingState
from upsnet.weights.model_file import save_model

KEPT_RECORDS, KEPT_WEIGHTS = 100, 2
_RECORD = re.compile(r"step-\d{8}\.json")
_WEIGHTS = re.compile(r"weights-(\d+-)?[0-9a-f]{8}\.safetensors")


@dataclass(frozen=True)
class Fault:
    """What was not finite on one rank, and with which images."""

    rank: int
    what: str
    images: list[str]
    micro_batches: list[list[int]]  # the sample numbers of each one under suspicion

    def to_json(self) -> dict[str, Any]:
        return {"rank": self.rank, "what": self.what, "images": self.images, "passes": self.micro_batches}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Fault":
        return cls(stored["rank"], stored["what"], stored["images"], stored["passes"])


@dataclass(frozen=True)
class BadStep:
    """The record of a skipped step."""

    step: int
    faults: list[Fault]
    weights: str  # a file beside the record
    loss_scale: float
    config: Config


class BadStepRecords:
    """A run's `bad_steps` folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, state: TrainingState, faults: list[Fault]) -> Path:
        """Record the current step and its weights, and return the record's path. Equal weights are stored once."""
        step, tensors = state.progress.step + 1, state.model.state_dict()
        weights = self.folder / f"weights-{tensor_checksum(tensors)}.safetensors"
        if weights.exists():
            weights.touch()
        else:
            save_model(weights, tensors, state.config, state.categories, step=step - 1)
        config = state.config.model_dump()
        config["data"] = {key: _absolute(value) for key, value in config["data"].items()}
        record = {
            "format_version": current_version("bad step"),
            "step": step,
            "faults": [fault.to_json() for fault in faults],
            "weights": weights.name,
            "loss_scale": state.guard.loss_scale,
            "config": Config.model_validate(config).model_dump(mode="json"),
        }
        path = self.folder / f"step-{step:08d}.json"
        write_text(path, json.dumps(with_checksum(record), indent=1))
        for old in (*self._oldest_first(_RECORD)[:-KEPT_RECORDS], *self.weights()[:-KEPT_WEIGHTS]):
            old.unlink()
        return path

    def weights(self) -> list[Path]:
        """List the weight files, oldest first."""
        return self._oldest_first(_WEIGHTS)

    def files(self) -> list[Path]:
        return [*self._oldest_first(_RECORD), *self.weights()]

    def remove_records(self) -> None:
        for path in self._oldest_first(_RECORD):
            path.unlink()

    def remove_partial_files(self) -> None:
        remove_partial_files(self.folder, lambda name: _RECORD.fullmatch(name) or _WEIGHTS.fullmatch(name))

    def _oldest_first(self, pattern: re.Pattern[str]) -> list[Path]:
        found = (path for path in self.folder.glob("*") if pattern.fullmatch(path.name))
        return sorted(found, key=lambda path: (path.stat().st_mtime_ns, path.name))


def read_bad_step(path: Path) -> BadStep:
    try:
        record = read_record("bad step", path.read_bytes(), path)
        faults, config = (
            [Fault.from_json(fault) for fault in record["faults"]],
            config_from_tree(record["config"], str(path)),
        )
        return BadStep(record["step"], faults, record["weights"], record["loss_scale"], config)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path}: not the record of a bad step, or damaged ({error}). Give a run's bad_steps/step-*.json."
        ) from error


def _absolute(value: object) -> object:
    """Resolve the paths in a setting, so that the record replays from any working folder."""
    if isinstance(value, tuple):
        return tuple(map(_absolute, value))
    return value.resolve() if isinstance(value, Path) else value
