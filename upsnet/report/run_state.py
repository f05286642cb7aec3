"""What a run's folder says of its model, and which results belong to that model."""

import logging
from dataclasses import dataclass
from pathlib import Path

from upsnet.errors import InputError
from upsnet.evaluation.folders import MAIN_FOLDER, result_folders
from upsnet.evaluation.identity import MODEL_FILE, Identity
from upsnet.evaluation.records import METRICS_JSON, Record, read_if_sound

log = logging.getLogger(__name__)

_TRAINING_BEGAN = ("started", "resumed", "resized")  # kinds of event


@dataclass(frozen=True)
class RunModel:
    checksum: str
    step: int | None  # None for a model of version 1
    unfinished: bool


def read_run_model(run: Path) -> RunModel | None:
    """The run's `model.safetensors`, or None if it is absent or damaged."""
    if not (run / MODEL_FILE).is_file():
        return None
    from upsnet.weights.model_file import read_model  # imports torch

    try:
        stored = read_model(run / MODEL_FILE)
    except InputError as error:
        log.warning("%s The report shows no scores for it.", error)
        return None
    return RunModel(stored.checksum, stored.step, stored.unfinished)


def results_of(run: Path, model: RunModel, events: list[Record]) -> tuple[Path, Record] | None:
    """The folder and the metrics of this model's evaluation, preferring `eval/`; None if it has none."""
    for folder in result_folders(run):
        if (metrics := read_if_sound(folder / METRICS_JSON)) is None:
            continue
        if identity := Identity.stated_in(metrics):
            if identity.weights.checksum == model.checksum:
                return folder, metrics
        elif folder.name == MAIN_FOLDER and model.step is None and _was_evaluated_last(events):
            return folder, metrics
    return None


def _was_evaluated_last(events: list[Record]) -> bool:
    """Whether the run has not trained since its final evaluation. Results of version 1 name no weights to go by."""
    kinds = [event["kind"] for event in events if event.get("kind") in (*_TRAINING_BEGAN, "evaluation")]
    return kinds[-1:] == ["evaluation"]
