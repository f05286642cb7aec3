"""What made a prediction: the weights and the settings."""

from dataclasses import dataclass
from typing import Any

from upsnet.config import Config
from upsnet.config.changes import settings

_INFERENCE_KEYS = ("test.", "model.rpn.test_proposals", "model.rpn.nms_threshold", "model.box_head.passes")


@dataclass(frozen=True)
class Provenance:
    file: str  # of the weights
    checksum: str  # of the tensors alone, so that a copy or another format of them is the same weights
    settings: dict[str, Any]  # from `inference_settings`

    def as_record(self) -> dict[str, Any]:
        return {"weights": {"file": self.file, "checksum": self.checksum}, "settings": self.settings}

    def made(self, record: dict[str, Any]) -> bool:
        """Whether a record names these weights and settings. Results of version 0.1.0 name none."""
        return (record.get("weights", {}).get("checksum"), record.get("settings")) == (self.checksum, self.settings)


def inference_settings(config: Config) -> dict[str, Any]:
    """The dotted keys that change what given weights predict, with their values."""
    return {key: value for key, value in settings(config).items() if key.startswith(_INFERENCE_KEYS)}
