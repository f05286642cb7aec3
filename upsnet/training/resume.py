"""Whether a checkpoint, or another rank, belongs to the same run as this one, and what differs."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from upsnet.config import Config
from upsnet.config.changes import check_changes, settings
from upsnet.config.loading import updated
from upsnet.config.published import CONVENTIONS
from upsnet.distributed.ranks import Cluster
from upsnet.errors import InputError
from upsnet.training.checkpoint import Checkpoint, class_names
from upsnet.training.schedule import fraction_done
from upsnet.training.state import DataIdentity, TrainingState

log = logging.getLogger(__name__)
ANEW = "Choose another `output` to start anew; `train.init_from` can carry a model's weights over."
# Where things lie and how the work is spread. The data's identity stands in for its paths.
_LOCAL_KEYS = {
    *("output", "data.root", "data.train_labels", "data.train_images", "data.val_labels", "data.val_images"),
    *("data.workers", "data.cache_megabytes"),
}
_BOOKKEEPING_KEYS = {
    *("format_version", "auto", "train.log_every", "train.trackers", "train.timeout", "train.final_eval"),
    *("train.checkpoint_every", "train.checkpoint_minutes", "train.keep_checkpoints", "train.validate_every"),
    "train.compile",
}
_TEST_SCALE_KEYS = {"test.size", "test.max_size", "test.scale", "test.trained_scale", "test.tile"}
_LENGTH_KEYS = {"train.steps", "train.minutes", "train.patience"}
_TRAINING_DATA, _VALIDATION_DATA = "training data", "validation data"


def check_ranks_agree(cluster: Cluster, config: Config, data: DataIdentity) -> None:
    local = _LOCAL_KEYS | {"train.init_from", "model.backbone.weights"}  # only the leader reads weights
    mine = {key: value for key, value in _described(config, data).items() if key not in local}
    first, *others = cluster.allgather(mine)
    for rank, theirs in enumerate(others, start=1):
        if differences := _differences(first, theirs):
            raise InputError(
                f"Ranks 0 and {rank} differ in {_listed(differences)}. Give every host the same config and data."
            )
    if cluster.size > config.train.batch_size and not cluster.elastic:
        raise InputError(
            f"{cluster.size} ranks cannot share `train.batch_size`={config.train.batch_size} images. "
            f"Start fewer, or set `train.batch_size={cluster.size}`; the rate and the schedule scale with it."
        )


def with_derived_values(config: Config, checkpoint: Checkpoint) -> Config:
    """The config with the checkpoint's values for what was derived at the start, from the labels or `init_from`.

    If training goes on at another scale, the scale of prediction stays `auto`, to be fitted again.
    """
    derived = [*config.auto, *(CONVENTIONS if config.train.init_from else ())]
    stored, given = settings(checkpoint.config), settings(config)
    if any(key not in config.auto and given[key] != stored[key] for key in ("data.scale", "data.sizes")):
        derived = [key for key in derived if key not in _TEST_SCALE_KEYS]
    return updated(config, {key: stored[key] for key in derived})


def resume(state: TrainingState, checkpoint: Checkpoint, *, was_evaluated: bool) -> None:
    """Fill `state` from the checkpoint, or refuse. `was_evaluated` says that the run has scored these weights."""
    changed = _differences(_described(checkpoint.config, checkpoint.data), _described(state.config, state.data))
    _check_fits(state, checkpoint, changed)
    state.restore(checkpoint.tensors, replace(checkpoint.progress))
    if changed.keys() & _LENGTH_KEYS:
        state.progress.ended_early = False
    if state.is_finished and _had_finished(checkpoint):
        _check_nothing_is_ignored(checkpoint, changed, was_evaluated)
        return
    log.info("Resuming after step %d from %s", checkpoint.progress.step, checkpoint.path)
    if keys := {key: change for key, change in changed.items() if key not in ("auto", _TRAINING_DATA)}:
        log.info("Changed since then: %s", _listed(keys))
    if _TRAINING_DATA in changed:
        log.warning("The training data has changed since the checkpoint. The classes are the same, so the run goes on.")
    health = state.progress.health
    if "train.lr" in changed:  # a new rate means what it says, and gets new chances
        health.rollbacks = health.bad_steps = 0
    if _TRAINING_DATA in changed or state.config.model != checkpoint.config.model:
        # The losses so far are no measure of those to come.
        health = replace(health, good_steps=0, mean_loss=0.0, lowest_mean_loss=None)
        state.progress = replace(state.progress, unlogged_sums={}, unlogged_steps=0, unreadable=[], health=health)


def _check_fits(state: TrainingState, checkpoint: Checkpoint, changed: Mapping[str, str]) -> None:
    ours, theirs = class_names(state.categories), checkpoint.classes
    if ours != theirs:
        different = ", ".join(sorted(set(ours) ^ set(theirs))[:8]) or "their order"
        raise InputError(f"{checkpoint.path} was trained on other classes than the data has: {different}. {ANEW}")
    check_changes(checkpoint.config, state.config, checkpoint.path)
    shapes = [{name: t.shape for name, t in tensors.items()} for tensors in (state.tensors(), checkpoint.tensors)]
    # A step's samples and its place in the schedule are both counted in batches.
    if shapes[0] != shapes[1] or changed.keys() & {"train.batch_size", "train.optimizer"}:
        raise InputError(
            f"{checkpoint.path} cannot be resumed with other frozen stages, another optimiser or another batch size "
            f"({_listed(changed)}). {ANEW}"
        )


def _had_finished(checkpoint: Checkpoint) -> bool:
    progress = checkpoint.progress
    return progress.ended_early or fraction_done(checkpoint.config.train, progress.step, progress.seconds) == 1


def _check_nothing_is_ignored(checkpoint: Checkpoint, changed: Mapping[str, str], was_evaluated: bool) -> None:
    """Refuse changes that could have no effect, as no step is left to take."""
    ignored = {key: change for key, change in changed.items() if key not in _LOCAL_KEYS | _BOOKKEEPING_KEYS}
    for_scoring = {key for key in ignored if key.startswith("test.") or key in (_VALIDATION_DATA, "data.val_split")}
    for_training = [key for key in ignored.keys() - for_scoring if not key.startswith("tune.")]
    if for_training or (ignored and was_evaluated):
        remedy = "`upsnet eval` scores it with other settings or data." if for_scoring and not for_training else ANEW
        raise InputError(
            f"The run in {checkpoint.path.parents[1]} finished after {checkpoint.progress.step} steps, and this one "
            f"differs in {_listed(ignored)}. To train it further, raise `train.steps` or `train.minutes`. {remedy}"
        )


def _described(config: Config, data: DataIdentity) -> dict[str, Any]:
    return settings(config) | {_TRAINING_DATA: data.train, _VALIDATION_DATA: data.val}


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    return {key: f"{old.get(key)} -> {value}" for key, value in new.items() if old.get(key) != value}


def _listed(differences: Mapping[str, str]) -> str:
    return ", ".join(f"{key}: {change}" for key, change in differences.items())
