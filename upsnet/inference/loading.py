"""Opening weights of either kind: a model file, which takes PyTorch, or an exported ONNX file, which does not."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from upsnet.config import Config, Overrides
from upsnet.inference import onnx_predictor
from upsnet.inference.onnx_predictor import OnnxPredictor
from upsnet.weights.onnx_file import ExportedModel, is_exported, read_exported

if TYPE_CHECKING:
    from upsnet.inference.predictor import Device, Predictor
    from upsnet.weights.model_file import StoredModel


def load(path: str | os.PathLike[str], device: Device = None, overrides: Overrides = ()) -> Predictor | OnnxPredictor:
    """Load a model file or an exported .onnx file onto `device`.

    Unless that is given, a model file goes to a GPU where there is one, and an ONNX file to the CPU. `overrides` are
    like `["test.size=512"]` or `{"test.size": 512}`.
    """
    stored = read_weights(Path(path))
    return build_predictor(stored, configure(stored, stored.config, overrides), device)


def read_weights(path: Path) -> StoredModel | ExportedModel:
    if is_exported(path):
        return read_exported(path.expanduser())
    from upsnet.weights.model_file import read_model

    return read_model(path)


def configure(stored: StoredModel | ExportedModel, config: Config, overrides: Overrides) -> Config:
    """`config` with what the weights settle, under `overrides`."""
    if isinstance(stored, ExportedModel):
        return onnx_predictor.configure(stored, config, overrides)
    from upsnet.inference import predictor

    return predictor.configure(stored, config, overrides)


def build_predictor(stored: StoredModel | ExportedModel, config: Config, device: Device) -> Predictor | OnnxPredictor:
    if isinstance(stored, ExportedModel):
        return OnnxPredictor(stored, device)
    from upsnet.inference import predictor

    return predictor.build_predictor(stored, config, device)
