"""What a result names as its origin: the weights, the data and the settings."""

from __future__ import annotations

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from upsnet.config import Config
from upsnet.errors import InputError

if TYPE_CHECKING:
    from upsnet.data.split import Split

log = logging.getLogger(__name__)

MODEL_FILE = "model.safetensors"  # a run's own model


@dataclass(frozen=True)
class Weights:
    file: str  # a bare name if it lies beside the results' folder, so that the two can move together
    checksum: str  # of the tensors alone, so that a copy or another format of them is the same weights


@dataclass(frozen=True)
class Data:
    split: str
    source: str  # where it was found; only the fingerprint tells data apart
    fingerprint: str

    @classmethod
    def of(cls, split: Split, config: Config, *, training: bool = False) -> Self:
        """The split that `config` names for validation, or else for training."""
        data = config.data
        source = (data.train_labels if training else data.val_labels) or data.root or data.train_labels
        return cls(split.name, ", ".join(map(str, source if isinstance(source, tuple) else [source])), split.identity)


@dataclass(frozen=True)
class Identity:
    weights: Weights
    data: Data
    settings: dict[str, Any]  # from `inference_settings`

    @classmethod
    def stated_in(cls, metrics: dict[str, Any]) -> Self | None:
        """The identity in a `metrics.json`, or None for version 1, which stated none."""
        if "weights" not in metrics:
            return None
        return cls(Weights(**metrics["weights"]), Data(**metrics["data"]), metrics["settings"])

    def as_record(self) -> dict[str, Any]:
        return asdict(self)

    def is_same_test(self, other: Identity) -> bool:
        """Whether the data and the settings agree, whatever the weights."""
        return (self.data.fingerprint, self.settings) == (other.data.fingerprint, other.settings)

    def is_same(self, other: Identity) -> bool:
        return self.is_same_test(other) and self.weights.checksum == other.weights.checksum


def holds_weights(path: Path, checksum: str) -> bool:
    """Whether `path` is a sound model file or ONNX file with this checksum."""
    from upsnet.inference.loading import read_weights  # slow to import

    try:
        return path.is_file() and read_weights(path).checksum == checksum
    except InputError as error:
        log.debug("%s", error)
        return False
