"""A request to score a weights file: its settings, its data, and the place for its results."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from upsnet.config import Config, load_config
from upsnet.config.loading import Overrides, command_line, find_experiment, given_keys, updated
from upsnet.data.opening import open_validation
from upsnet.data.split import Split
from upsnet.errors import InputError
from upsnet.evaluation.ranks import Ranks
from upsnet.evaluation.records import MODEL_FILE, Identity, Record, Weights
from upsnet.evaluation.results import MAIN_FOLDER, choose_folder
from upsnet.inference.backends import Device
from upsnet.inference.loading import build_predictor, configure, read_weights
from upsnet.inference.provenance import inference_settings
from upsnet.storage.ownership import is_run_folder

if TYPE_CHECKING:
    from upsnet.weights.model_file import StoredModel
    from upsnet.weights.onnx_file import ExportedModel


@dataclass(frozen=True)
class Request:
    """The weights that the user asks to have scored, and the settings given for that."""

    weights: Path
    overrides: Overrides
    experiment: Config | None  # in place of the config that is stored with the weights
    experiment_keys: set[str]  # those that the experiment sets
    names_output: bool

    @classmethod
    def checked(cls, weights: Path, overrides: Overrides = (), experiment: str | None = None) -> Request:
        """Refuse unknown keys and a bad experiment file, without reading the weights."""
        config, names_output = None, "output" in command_line(overrides).values
        if experiment is not None:
            config, file = load_config(experiment), find_experiment(experiment)
            # A run's own config.yaml names the place where it was trained, which it may have left.
            of_a_run = file.name == "config.yaml" and is_run_folder(file.parent)
            names_output |= config.output != Path("runs") / file.stem and not of_a_run
        return cls(
            weights.expanduser(), overrides, config, given_keys(experiment) if experiment else set(), names_output
        )


@dataclass(frozen=True)
class Evaluation:
    """A request with its weights read and its data opened."""

    request: Request
    stored: StoredModel | ExportedModel
    config: Config
    split: Split

    @classmethod
    def open(cls, request: Request) -> Evaluation:
        """Read the weights, and open the data that the experiment names, or else the config stored with the weights."""
        stored = read_weights(request.weights)
        config = request.experiment or stored.config
        if "test.smooth_outlines" not in request.experiment_keys:  # a model is scored as it predicts
            config = updated(config, {"test.smooth_outlines": stored.config.test.smooth_outlines})
        config = configure(stored, config, request.overrides)
        return cls(request, stored, config, open_validation(config.data, stored.categories, stored.config.data))

    def place(self) -> tuple[Identity, Path]:
        """Return the identity of the results, and the folder for them."""
        weights, config, trained = self.request.weights, self.config, self.stored.config
        to_output = self.request.names_output or not os.access(weights.parent, os.W_OK)
        parent = config.output if to_output else weights.parent
        file = weights.name if parent.resolve() == weights.parent.resolve() else str(weights.absolute())
        identity = Identity.of(Weights(file, self.stored.checksum), self.split, config)
        if self.request.names_output:
            return identity, parent / MAIN_FOLDER
        as_trained = config.data == trained.data and identity.settings == inference_settings(trained)
        is_runs_own = as_trained and file == MODEL_FILE and is_run_folder(parent)
        return identity, choose_folder(parent, identity, self.split, is_runs_own=is_runs_own)

    def run(self, cluster: Ranks, device: Device) -> tuple[Record, Path]:
        """Score the split and write the results. Returns the metrics and their folder. Every rank must call it."""
        from upsnet.evaluation.evaluate import evaluate_split  # imports torch

        predictor = build_predictor(self.stored, self.config, device)
        identity, folder = cluster.allgather(self.place() if cluster.rank == 0 else None)[0]
        metrics = evaluate_split(predictor, self.split, identity, folder, cluster)
        if not metrics["images"]:
            raise InputError(f"No image of `{self.split.name}` could be read. Check it with `upsnet check-data`.")
        return metrics, folder
