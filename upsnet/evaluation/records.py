"""The JSON records of an evaluation: their names, how they are read, and what they state about their origin."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from upsnet.config import Config
from upsnet.data.split import Split
from upsnet.errors import InputError
from upsnet.inference.provenance import inference_settings
from upsnet.storage import migrations
from upsnet.storage.integrity import parse_record, with_checksum

log = logging.getLogger(__name__)

METRICS_JSON = "metrics.json"
INSTANCES_JSON = "instances.json"
EXAMPLES_JSON = "examples.json"
ANALYSIS_JSON = "analysis.json"
SUBMISSION = "submission.zip"
REPORT = "report.html"
MODEL_FILE = "model.safetensors"  # a run's own model

Record = dict[str, Any]


@dataclass(frozen=True)
class Weights:
    file: str  # a bare name if it lies beside the results' folder, so that the two can move together
    checksum: str  # of the tensors alone, so that a copy or another format of them is the same weights


@dataclass(frozen=True)
class Data:
    split: str
    source: str  # where it was found; only the fingerprint tells data apart
    fingerprint: str  # `Split.identity`


@dataclass(frozen=True)
class Identity:
    """The weights, the data and the settings that a result was made from. Each record of the result states them."""

    weights: Weights
    data: Data
    settings: dict[str, Any]  # from `inference_settings`

    @classmethod
    def of(cls, weights: Weights, split: Split, config: Config, *, training: bool = False) -> Self:
        """Describe a result on the validation split of `config`, or on its training split."""
        data = config.data
        source = (data.train_labels if training else data.val_labels) or data.root or data.train_labels
        sources = ", ".join(map(str, source if isinstance(source, tuple) else [source]))
        return cls(weights, Data(split.name, sources, split.identity), inference_settings(config))

    @classmethod
    def stated_in(cls, record: Record) -> Self:
        return cls(Weights(**record["weights"]), Data(**record["data"]), record["settings"])

    def as_record(self) -> Record:
        return asdict(self)

    def is_same_test(self, other: Self) -> bool:
        """Return whether the data and the settings agree, whatever the weights."""
        return (self.data.fingerprint, self.settings) == (other.data.fingerprint, other.settings)

    def is_same(self, other: Self) -> bool:
        """Return whether the weights agree too. The names of files and folders do not matter."""
        return self.is_same_test(other) and self.weights.checksum == other.weights.checksum


class DamagedResults(InputError):
    """A result file does not hold what was written to it."""


def as_stored(content: Mapping[str, Any]) -> Record:
    """Add the format version and the checksum that a result file has."""
    return with_checksum({"format_version": migrations.current_version("results"), **content})


def as_text(record: Record, indent: int | None = 2) -> str:
    return json.dumps(record, indent=indent) + "\n"


def read_record(path: Path) -> Record | None:
    """Read a result file in today's format. Returns None if it is absent, and raises `DamagedResults`."""
    if not path.is_file():
        return None
    text = path.read_bytes()
    try:
        if "format_version" not in parse_record(text):
            raise ValueError("it states no format version")
        return migrations.read_record("results", text, path, path=path)
    except InputError:
        raise
    except ValueError as error:
        raise DamagedResults(f"{path} is damaged ({error}). `upsnet eval` writes it again.") from error


def read_if_sound(path: Path, *, warn: bool = True) -> Record | None:
    """Read a result file like `read_record`, but log a damaged one and treat it as absent."""
    try:
        return read_record(path)
    except DamagedResults as error:
        log.log(logging.WARNING if warn else logging.DEBUG, "%s", error)
        return None
