"""Opening weights of either kind: a model file, which takes PyTorch, or an exported ONNX file, which does not."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from upsnet.config import Config, Overrides, override
from upsnet.config.inference import TUNABLE
from upsnet.config.loading import updated
from upsnet.config.root import check_changes, settings
from upsnet.inference.backends import Device
from upsnet.inference.backends.onnx_runtime import OnnxBackend
from upsnet.inference.predictor import Predictor
from upsnet.weights.onnx_file import ExportedModel, is_exported, read_exported

if TYPE_CHECKING:
    from upsnet.weights.model_file import StoredModel


def load(path: str | os.PathLike[str], device: Device = None, overrides: Overrides = ()) -> Predictor:
    """Load a model file or an exported .onnx file onto `device`.

    Unless that is given, a model file goes to a GPU where there is one, and an ONNX file to the CPU. `overrides` are
    like `["test.size=512"]` or `{"test.size": 512}`.
    """
    stored = read_weights(Path(path), device)
    return build_predictor(stored, configure(stored, stored.config, overrides), device)


def read_weights(path: Path, device: Device = None) -> StoredModel | ExportedModel:
    """Read a file of weights. An ONNX file's session is opened on the way, on `device`."""
    if is_exported(path):
        return read_exported(path.expanduser(), device)
    from upsnet.weights.model_file import read_model

    return read_model(path)


def configure(stored: StoredModel | ExportedModel, config: Config, overrides: Overrides) -> Config:
    """Give `config` the network of the weights and their fitted and tuned values, and then apply `overrides`."""
    trained, own = settings(stored.config), {"model": stored.config.model}
    if isinstance(stored, ExportedModel):
        config = config.model_copy(update={"test": stored.config.test})
    tuned = [f"test.{name}" for name in TUNABLE if getattr(config.tune, name) and getattr(stored.config.tune, name)]
    tuned += ["test.class_thresholds"] * ("test.score_threshold" in tuned)
    config = override(updated(config.model_copy(update=own), {key: trained[key] for key in tuned}), overrides)
    config = updated(config, {key: trained[key] for key in config.auto})
    check_changes(stored.config, config, stored.source)
    if isinstance(stored, ExportedModel):
        stored.check_settings(config, overrides)
    return config


def build_predictor(stored: StoredModel | ExportedModel, config: Config, device: Device) -> Predictor:
    """Load the weights onto a backend. `config` comes from `configure`."""
    if isinstance(stored, ExportedModel):
        return Predictor(OnnxBackend(stored, device), config.test)
    from upsnet.inference.backends.pytorch import TorchBackend, choose_device

    chosen = choose_device(device)
    return Predictor(TorchBackend(replace(stored, config=config).build().to(chosen)), config.test)
