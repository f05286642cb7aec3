"""The state that a run starts from, and the checks that a checkpoint or another rank belongs to the same run."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from upsnet.config import Config
from upsnet.config.loading import updated
from upsnet.config.published import CONVENTIONS
from upsnet.config.root import check_changes, settings
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.split import Split
from upsnet.distributed.cluster import Cluster
from upsnet.errors import InputError
from upsnet.evaluation.results import stored_metrics
from upsnet.storage.integrity import tensor_checksum
from upsnet.training.callbacks import TrainingResult
from upsnet.training.checkpoint import Checkpoint, Checkpoints, class_names
from upsnet.training.folder import RunFolder
from upsnet.training.optimizer import decay_problem, fraction_done
from upsnet.training.state import DataIdentity, TrainingState
from upsnet.weights.initial import adopt_conventions

log = logging.getLogger(__name__)
_ANEW = "Choose another `output` to start anew; `train.init_from` can carry a model's weights over."
_PATH_KEYS = {
    f"data.{name}" for name in ("root", "train_labels", "train_images", "val_labels", "val_images", "unlabelled")
}
# Keys that may differ from host to host. The data is compared by its identity, and not by its paths.
_LOCAL_KEYS = {*_PATH_KEYS, "output", "data.encoding", "data.workers", "data.cache_megabytes"}
_BOOKKEEPING_KEYS = {
    *("format_version", "auto", "train.log_every", "train.trackers", "train.timeout", "train.final_eval"),
    *("train.checkpoint_every", "train.checkpoint_minutes", "train.keep_checkpoints", "train.validate_every"),
    "train.compile",
}
_TEST_SCALE_KEYS = {"test.size", "test.max_size", "test.scale", "test.trained_scale", "test.tile"}
_TRIAL_STEPS = 100  # a run of at most this many is not meant to give a good model
_LENGTH_KEYS = {"train.steps", "train.minutes", "train.patience"}
_TRAINING_DATA, _VALIDATION_DATA = "training data", "validation data"


def stored_defaults(config: Config, given_keys: set[str]) -> dict[str, Any] | None:
    """Return the run's own values of the defaults that have changed since its checkpoint, or None if it has none.

    A key counts as a default if neither this command nor the checkpoint's set it. This only reads the folder, so it can
    come before the data is opened, which such a key may affect.
    """
    if (checkpoint := Checkpoints(config.output / "checkpoints").peek()) is None:
        return None
    stored, wanted = settings(checkpoint.config), settings(config)
    chosen = {*given_keys, *checkpoint.given_keys, *config.auto, "auto", "format_version", "output"}
    return {key: value for key, value in stored.items() if key not in chosen and value != wanted[key]}


def first_state(config: Config, train: Split, data: DataIdentity, folder: RunFolder, cluster: Cluster) -> TrainingState:
    """Return the state of the folder's newest checkpoint, or that of step 0 if it has none."""
    _check_source_is_elsewhere(config, folder)
    on_gpu = cluster.device.type == "cuda"
    if checkpoint := folder.checkpoints.newest():
        config = fit_to_data(_with_derived_values(config, checkpoint), train, on_gpu)
        state = TrainingState(config, train.categories, data, cluster)
        _resume(state, checkpoint, was_evaluated=bool(folder.events_of("evaluation", step=checkpoint.progress.step)))
        return state
    if weights := next((path for path in (folder.model, folder.best) if path.exists()), None):
        raise InputError(
            f"{folder.path} holds the weights of a run, but no checkpoint to go on from. Choose another `output`; "
            f"`train.init_from={weights}` starts from them."
        )
    if (problem := decay_problem(config.train)) and (config.train.minutes or config.train.steps > _TRIAL_STEPS):
        raise InputError(problem)
    state = TrainingState(fit_to_data(adopt_conventions(config), train, on_gpu), train.categories, data, cluster)
    state.start_afresh()
    return state


def earlier_result(state: TrainingState, folder: RunFolder) -> TrainingResult | None:
    """Return the result of a finished run, or None if steps are left or its model, scores or report need writing."""
    step = state.progress.step
    if not state.is_finished or not folder.events_of("finished", step=step):
        return None
    model = folder.read(folder.model)
    if model is None or model.unfinished or model.checksum != tensor_checksum(state.model.state_dict()):
        log.info("Writing %s again from the checkpoint.", folder.model)
        return None
    metrics = stored_metrics(folder.path, model.checksum)
    if metrics is None and state.config.train.final_eval and state.data.val is not None:
        return None
    if not (folder.path / "report.html").exists() or not folder.files.is_free("report.html"):
        return None
    key = "steps" if state.config.train.minutes is None else "minutes"
    log.info(
        "The run in %s has already finished, after %d steps; nothing was changed. To train on, raise `train.%s`; "
        "to start anew, choose another `output`.",
        *(folder.path, step, "patience" if state.progress.ended_early and state.config.train.patience else key),
    )
    return TrainingResult(folder.path, folder.model, metrics or {})


def check_ranks_agree(cluster: Cluster, config: Config, data: DataIdentity) -> None:
    """Refuse ranks whose config or data differ, and more ranks than a batch has images."""
    local = _LOCAL_KEYS | {"train.init_from", "model.backbone.weights"}  # only the leader reads weights
    mine = {key: value for key, value in _described(config, data).items() if key not in local}
    first, *others = cluster.allgather(mine | {"auto": sorted(set(config.auto) - local)})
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


def _check_source_is_elsewhere(config: Config, folder: RunFolder) -> None:
    written = [path.resolve() for path in (folder.model, folder.best, *folder.bad_steps.weights())]
    for key, source in {"init_from": config.train.init_from, "teacher": config.train.teacher}.items():
        if source and source.expanduser().resolve() in written:
            raise InputError(f"`train.{key}`: {source} is a file that this run would replace. {_ANEW}")


def _with_derived_values(config: Config, checkpoint: Checkpoint) -> Config:
    """Return the config with the checkpoint's values for what was derived from the labels or from `train.init_from`.

    If training goes on at another scale, the scale of prediction stays `auto`, to be fitted again.
    """
    derived = [*(set(config.auto) - _LOCAL_KEYS), *(CONVENTIONS if config.train.init_from else ())]
    stored, wanted = settings(checkpoint.config), settings(config)
    if any(key not in config.auto and wanted[key] != stored[key] for key in ("data.scale", "data.sizes")):
        derived = [key for key in derived if key not in _TEST_SCALE_KEYS]
    return updated(config, {key: stored[key] for key in derived})


def _resume(state: TrainingState, checkpoint: Checkpoint, *, was_evaluated: bool) -> None:
    """Fill `state` from the checkpoint, or refuse it. `was_evaluated` says that the run has scored these weights."""
    changed = _differences(
        _described(checkpoint.config, checkpoint.data or state.data), _described(state.config, state.data)
    )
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
    if "train.lr" in changed:  # a new rate is used in full, and gets a new set of rollbacks
        health.rollbacks = health.bad_steps = 0
    if _TRAINING_DATA in changed or state.config.model != checkpoint.config.model:
        # Earlier losses cannot be compared with those to come.
        health = replace(health, good_steps=0, mean_loss=0.0, lowest_mean_loss=None)
        state.progress = replace(state.progress, unlogged_sums={}, unlogged_steps=0, unreadable=[], health=health)


def _check_fits(state: TrainingState, checkpoint: Checkpoint, changed: Mapping[str, str]) -> None:
    """Refuse a checkpoint with other classes, another network, another optimizer or another batch size."""
    ours, theirs = class_names(state.categories), checkpoint.classes
    if ours != theirs:
        different = ", ".join(sorted(set(ours) ^ set(theirs))[:8]) or "their order"
        raise InputError(
            f"{checkpoint.path} was trained on other classes than the data has: {different}. If only their names "
            f"differ, `data.rename` gives them the run's; `upsnet check-data` shows how the data is read. {_ANEW}"
        )
    own_settings = f"`--cfg {checkpoint.path.parents[1] / 'config.yaml'}` resumes the run with its own settings."
    try:
        check_changes(checkpoint.config, state.config, checkpoint.path)
    except InputError as error:
        raise InputError(f"{error} {own_settings}") from error
    shapes = [{name: t.shape for name, t in tensors.items()} for tensors in (state.tensors(), checkpoint.tensors)]
    # A step's samples and its place in the schedule are both counted in batches.
    if shapes[0] != shapes[1] or changed.keys() & {"train.batch_size", "train.optimizer"}:
        raise InputError(
            f"{checkpoint.path} cannot be resumed with other frozen stages, another optimizer or another batch size, "
            f"nor can it begin or end self-training ({_listed(changed)}). {own_settings} {_ANEW}"
        )


def _had_finished(checkpoint: Checkpoint) -> bool:
    progress = checkpoint.progress
    return progress.ended_early or fraction_done(checkpoint.config.train, progress.step, progress.seconds) == 1


def _check_nothing_is_ignored(checkpoint: Checkpoint, changed: Mapping[str, str], was_evaluated: bool) -> None:
    """Refuse changes to a finished run that could have no effect, because no step is left to take."""
    local = _LOCAL_KEYS if checkpoint.data else _LOCAL_KEYS - _PATH_KEYS  # with no identity, the paths must serve
    ignored = {key: change for key, change in changed.items() if key not in local | _BOOKKEEPING_KEYS}
    for_scoring = {key for key in ignored if key.startswith("test.") or key in (_VALIDATION_DATA, "data.val_split")}
    for_training = [key for key in ignored.keys() - for_scoring if not key.startswith("tune.")]
    if for_training or (ignored and was_evaluated):
        remedy = "`upsnet eval` scores it with other settings or data." if for_scoring and not for_training else _ANEW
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
