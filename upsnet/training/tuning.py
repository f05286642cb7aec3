"""Tuning a finished model's thresholds, on training images whose score is never reported."""

import logging
from dataclasses import replace

import numpy as np

from upsnet.config import Config
from upsnet.config.loading import updated
from upsnet.data.split import Split
from upsnet.evaluation.tuning import Settings, sampling_order, tune
from upsnet.inference.backends.pytorch import TorchBackend
from upsnet.inference.predictor import Predictor
from upsnet.storage.integrity import tensor_checksum
from upsnet.training.folder import BEST, MODEL
from upsnet.training.hooks import Context
from upsnet.training.validation import predictor_for
from upsnet.weights.model_file import StoredModel

log = logging.getLogger(__name__)

MOST_HELD_OUT = 0.1  # of the training images
FEWEST_STRAYS, MANY_STRAYS = 10, 0.3  # unlabelled objects that put the labels in doubt; the second is per labelled one


def split_for_tuning(train: Split, val: Split | None, config: Config) -> tuple[Split, Split]:
    """Return the images to train on and those to tune on. The latter hold no validation image, nor a copy of one."""
    files = _files(train)
    unscored = np.ones(len(train), bool) if val is None else ~np.isin(files, _files(val))
    order, count = sampling_order(train), min(config.tune.images, int(MOST_HELD_OUT * len(train)))
    if _is_tuned(config) and config.tune.holdout:
        names = files & 0xFFFFFFFF  # augmented copies of a photo share one, and stay together
        held_out = np.isin(names, names[order[unscored[order]][:count]])
        if held_out.any() and not held_out.all():
            log.info(
                "Keeping %d images of %s out of training, to tune on (`tune.holdout`).", held_out.sum(), train.name
            )
            return _subset(train, ~held_out), _subset(train, held_out & unscored)
        log.warning("%s has too few images for `tune.holdout`, so all of them are trained on.", train.name)
    return train, _subset(train, unscored)


def tuned_config(run: Context) -> Config:
    """Return the run's config with thresholds tuned for its present weights. Every rank must call this."""
    if not (run.state.is_finished and _is_tuned(run.state.config)):
        return run.state.config
    with predictor_for(run, f"tuning {MODEL}") as predictor:
        return _tuned(run, predictor, MODEL)


def tune_best_model(run: Context, final: Config) -> None:
    """Store tuned values in `best.safetensors` too. Every rank must call this.

    `final` has the values of the last weights, which serve if those are the best.
    """
    state, cluster = run.state, run.cluster
    if not _is_tuned(state.config):
        return
    best = run.folder.read(run.folder.best) if cluster.is_leader else None
    is_earlier = best is not None and best.checksum != tensor_checksum(state.model.state_dict())
    if cluster.broadcast(is_earlier):
        cluster.watchdog.note(f"tuning {BEST}", slow=True)
        weights = best.state if best else state.model.state_dict()  # the other ranks need only the shapes
        model = StoredModel(weights, state.config, state.categories, BEST).build().to(cluster.device)
        cluster.broadcast_tensors(model.state_dict().values())
        with run.scored_maps.serving(model.backbone, keeps_more=False):
            final = _tuned(run, Predictor(TorchBackend(model), state.config.test, warns=False), BEST)
    if best:
        run.folder.rewrite_best(replace(best, config=final))


def _is_tuned(config: Config) -> bool:
    """Partial labels cannot show what a low threshold costs."""
    return config.tune.is_on and not config.data.partial


def _tuned(run: Context, predictor: Predictor, file: str) -> Config:
    config = run.state.config
    settings, images, labelled, unlabelled = tune(predictor, run.tuning, config.tune, run.cluster)
    if run.cluster.is_leader:
        if settings:
            message = f"Tuned {file} on {images} images of {run.tuning.name}: {_listed(settings)}."
        elif images:
            message = f"{file} is not tuned, as it finds nothing to tune for in {images} images of {run.tuning.name}."
        else:
            message = f"{file} is not tuned, as every image of {run.tuning.name} is unreadable or a validation image."
        log.log(logging.INFO if settings else logging.WARNING, "%s", message)
        run.folder.record(run.state.progress.step, "tuning", message, file=file, settings=settings)
        log.debug("It is sure of %d objects that have a label, and of %d that have none.", labelled, unlabelled)
        if file == MODEL and min(labelled, unlabelled) >= FEWEST_STRAYS and unlabelled >= MANY_STRAYS * labelled:
            message = (
                f"In {images} of its own training images, the model is sure of {unlabelled} objects that have no "
                f"label, beside {labelled} that have one. If not every object is labelled, set `data.partial=true`."
            )
            log.warning("%s", message)
            run.folder.record(run.state.progress.step, "unlabelled_objects", message)
    return updated(config, settings)


def _listed(settings: Settings) -> str:
    def as_text(value: object) -> object:
        return f"{{{', '.join(f'{k}: {v}' for k, v in value.items())}}}" if isinstance(value, dict) else value

    return ", ".join(f"`{key}`={as_text(value)}" for key, value in settings.items() if value != {})


def _files(split: Split) -> np.ndarray:
    """Return a key for each image, int64 [N]: its file size and, in the low 32 bits, the hash of its name."""
    images = np.concatenate([part.index.images[part.rows] for part in split.parts])
    return images["file_size"] << 32 | images["name_hash"]


def _subset(split: Split, chosen: np.ndarray) -> Split:
    flags = np.split(chosen, np.cumsum([len(part.rows) for part in split.parts])[:-1])
    parts = (replace(part, rows=part.rows[own]) for part, own in zip(split.parts, flags, strict=True))
    return replace(split, parts=tuple(parts))
