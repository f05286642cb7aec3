"""Whether a checkpoint, or another rank, belongs to the same run as this one, and what differs."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from upsnet.config import Config
from upsnet.config.loading import flatten, updated
from upsnet.data.splits import Split
from upsnet.errors import InputError
from upsnet.training.checkpoint import Checkpoint, class_names
from upsnet.training.cluster import Cluster
from upsnet.training.state import TrainingState
from upsnet.weights.initial import CONVENTIONS

log = logging.getLogger(__name__)
_ANEW = "Choose another `output` to start anew; `train.init_from` can carry the weights of a finished run over."


def settings(config: Config) -> dict[str, Any]:
    return dict(flatten(config.model_dump(mode="json")))


def changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    return ", ".join(f"{key}: {old.get(key)} -> {value}" for key, value in new.items() if old.get(key) != value)


def check_ranks_agree(cluster: Cluster, config: Config, train: Split, val: Split | None) -> None:
    # Hosts may keep the same files in different places, and only rank 0 reads weights.
    local = {key for key, value in flatten(config.model_dump()) if isinstance(value, Path)}
    local |= {"data.workers", "model.backbone.weights"}
    mine = {key: value for key, value in settings(config).items() if key not in local}
    mine |= {"training data": train.fingerprint, "validation data": val.fingerprint if val is not None else None}
    first, *others = cluster.allgather(mine)
    for rank, theirs in enumerate(others, start=1):
        if differences := changes(first, theirs):
            raise InputError(f"Ranks 0 and {rank} differ in {differences}. Give every host the same config and data.")
    if cluster.size > config.train.batch_size and not cluster.elastic:
        raise InputError(
            f"{cluster.size} ranks cannot share `train.batch_size`={config.train.batch_size} images. "
            f"Start fewer, or set `train.batch_size={cluster.size}`; the rate and the schedule scale with it."
        )


def with_derived_values(config: Config, checkpoint: Checkpoint) -> Config:
    """What was derived at the start, from the labels or from `train.init_from`, stays as the weights know it."""
    derived = [*config.auto, *(CONVENTIONS if config.train.init_from else ())]
    stored = settings(checkpoint.config)
    return updated(config, {key: stored[key] for key in derived})


def resume(state: TrainingState, checkpoint: Checkpoint, fingerprint: str) -> None:
    changed = changes(settings(checkpoint.config), settings(state.config))
    _check_fits(state, checkpoint, changed)
    state.restore(checkpoint.tensors, checkpoint.progress)
    log.info("Resuming after step %d from %s", checkpoint.progress.step, checkpoint.path)
    if changed:
        log.info("Changed since then: %s", changed)
    if fingerprint != checkpoint.fingerprint:
        log.warning("The training data has changed since the checkpoint. The classes are the same, so the run goes on.")
    health = state.progress.health
    if state.config.train.lr != checkpoint.config.train.lr:  # a new rate means what it says, and gets new chances
        health.rollbacks = health.trouble = 0
    if fingerprint != checkpoint.fingerprint or state.config.model != checkpoint.config.model:
        # The losses so far are no measure of those to come.
        health = replace(health, good_steps=0, mean_loss=0.0, lowest_mean_loss=None)
        state.progress = replace(state.progress, unlogged_sums=[], unlogged_steps=0, unreadable=[], health=health)


def _check_fits(state: TrainingState, checkpoint: Checkpoint, changed: str) -> None:
    ours, theirs = class_names(state), checkpoint.classes
    if ours != theirs:
        different = ", ".join(sorted(set(ours) ^ set(theirs))[:8]) or "their order"
        raise InputError(f"{checkpoint.path} was trained on other classes than the data has: {different}. {_ANEW}")
    shapes = [{name: t.shape for name, t in tensors.items()} for tensors in (state.tensors(), checkpoint.tensors)]
    # A step's samples and its place in the schedule are both counted in batches.
    if shapes[0] != shapes[1] or state.config.train.batch_size != checkpoint.config.train.batch_size:
        raise InputError(
            f"{checkpoint.path} cannot be resumed with another network, optimiser or batch size ({changed}). {_ANEW}"
        )
