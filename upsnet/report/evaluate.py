"""Evaluating a model file and reporting on it: `upsnet.evaluate`, and the work of `upsnet eval`.

Importing this module does not import torch, so that a mistyped key is refused at once.
"""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from upsnet.config import Config, load_config
from upsnet.config.loading import Overrides, command_line, find_experiment
from upsnet.console import reporting
from upsnet.errors import InputError, remedies
from upsnet.evaluation import MEMORY_ADVICE
from upsnet.evaluation.folders import MAIN_FOLDER, choose_folder
from upsnet.evaluation.identity import MODEL_FILE, Data, Identity, Weights
from upsnet.evaluation.ranks import Alone, Ranks
from upsnet.inference.provenance import inference_settings
from upsnet.report.page import update_reports
from upsnet.storage.ownership import is_run_folder

if TYPE_CHECKING:
    from upsnet.data.split import Split
    from upsnet.inference.backends import Device
    from upsnet.weights.model_file import StoredModel
    from upsnet.weights.onnx_file import ExportedModel

log = logging.getLogger(__name__)


def evaluate(weights: str | os.PathLike[str], overrides: Overrides = (), *, device: Device = None) -> dict[str, Any]:
    """Score a model on the validation split that it was trained with, and return what `metrics.json` holds.

    `overrides` is a list of `key=value` or a mapping of dotted keys, such as `{"data.root": "other_export"}`. The
    results and a report go beside the weights, or to `OUTPUT/eval` if `output` is among the overrides. It runs on
    `device`, or else on a GPU where there is one. Bad weights, data or settings raise a `ValueError`.
    """
    with remedies(MEMORY_ADVICE), reporting():
        return Evaluation.open(Request.checked(Path(weights), overrides)).run(Alone(), device)


@dataclass(frozen=True)
class Request:
    """What the user asks to have scored."""

    weights: Path
    overrides: Overrides
    experiment: Config | None  # in place of the config that is stored with the weights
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
        return cls(weights.expanduser(), overrides, config, names_output)


@dataclass(frozen=True)
class Evaluation:
    """A request with its weights read and its data opened."""

    request: Request
    stored: StoredModel | ExportedModel
    config: Config
    split: Split

    @classmethod
    def open(cls, request: Request) -> Evaluation:
        """The weights give the network and its classes. The experiment, or else their stored config, gives the rest."""
        from upsnet.data.opening import open_validation
        from upsnet.inference.loading import configure, read_weights

        stored = read_weights(request.weights)
        config = configure(stored, request.experiment or stored.config, request.overrides)
        return cls(request, stored, config, open_validation(config.data, stored.categories, stored.config.data))

    def place(self) -> tuple[Identity, Path]:
        """The identity of the results, and the folder for them."""
        from upsnet.evaluation.results import has_room

        weights, config, trained = self.request.weights, self.config, self.stored.config
        to_output = self.request.names_output or not os.access(weights.parent, os.W_OK)
        parent = config.output if to_output else weights.parent
        file = weights.name if parent.resolve() == weights.parent.resolve() else str(weights.absolute())
        settings = inference_settings(config)
        identity = Identity(Weights(file, self.stored.checksum), Data.of(self.split, config), settings)
        if self.request.names_output:
            return identity, parent / MAIN_FOLDER
        as_trained = config.data == trained.data and settings == inference_settings(trained)
        is_runs_own = as_trained and file == MODEL_FILE and is_run_folder(parent)
        return identity, choose_folder(parent, identity, partial(has_room, self.split), is_runs_own=is_runs_own)

    def run(self, cluster: Ranks, device: Device) -> dict[str, Any]:
        """Score the split, write the results and their report, and return the metrics. Every rank must call it."""
        from upsnet.evaluation.evaluate import evaluate_split
        from upsnet.inference.loading import build_predictor

        predictor = build_predictor(self.stored, self.config, device)
        identity, folder = cluster.allgather(self.place() if cluster.rank == 0 else None)[0]
        metrics = evaluate_split(predictor, self.split, identity, folder, cluster)
        if not metrics["images"]:
            raise InputError(f"No image of `{self.split.name}` could be read. Check it with `upsnet check-data`.")
        if cluster.rank == 0:
            log.info("The report is %s", update_reports(folder))
        return metrics
