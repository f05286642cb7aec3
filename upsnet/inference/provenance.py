"""What made a prediction: the weights and the settings."""

from dataclasses import dataclass
from typing import Any

from upsnet.config import Config
from upsnet.config.root import settings

_INFERENCE_KEYS = ("test.", "model.rpn.test_proposals", "model.rpn.nms_threshold", "model.box_head.passes")


@dataclass(frozen=True)
class Provenance:
    file: str  # of the weights
    checksum: str  # of the tensors alone, so that a copy or another format of them is the same weights
    settings: dict[str, Any]  # from `inference_settings`

    def as_record(self) -> dict[str, Any]:
        return {"weights": {"file": self.file, "checksum": self.checksum}, "settings": self.settings}

    def made(self, record: dict[str, Any]) -> bool:
        """Return whether a record names these weights and settings."""
        return (record["weights"]["checksum"], record["settings"]) == (self.checksum, self.settings)


def inference_settings(config: Config) -> dict[str, Any]:
    """Return the dotted keys that change what given weights predict, with their values."""
    return {key: value for key, value in settings(config).items() if key.startswith(_INFERENCE_KEYS)}
