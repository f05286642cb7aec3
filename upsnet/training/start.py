"""The state that the leader starts from: the newest checkpoint, or step 0."""

import logging
from dataclasses import replace

from upsnet.config import Config
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.split import Split
from upsnet.distributed.ranks import Cluster
from upsnet.errors import InputError
from upsnet.evaluation.results import stored_metrics
from upsnet.storage.integrity import tensor_checksum
from upsnet.training.folder import RunFolder
from upsnet.training.result import TrainingResult
from upsnet.training.resume import ANEW, resume, with_derived_values
from upsnet.training.state import DataIdentity, TrainingState
from upsnet.weights.initial import adopt_conventions

log = logging.getLogger(__name__)


def first_state(config: Config, train: Split, data: DataIdentity, folder: RunFolder, cluster: Cluster) -> TrainingState:
    _check_source_is_elsewhere(config, folder)
    if checkpoint := folder.checkpoints.newest():
        if checkpoint.data == (train.fingerprint, None):  # version 1 stored only this, and nothing of the val split
            checkpoint = replace(checkpoint, data=data)
        config = with_derived_values(config, checkpoint)
        state = TrainingState(fit_to_data(config, train) if config.auto else config, train.categories, data, cluster)
        resume(state, checkpoint, was_evaluated=bool(folder.events_of("evaluation", step=checkpoint.progress.step)))
        return state
    if weights := next((path for path in (folder.model, folder.best) if path.exists()), None):
        raise InputError(
            f"{folder.path} holds the weights of a run, but no checkpoint to go on from. Choose another `output`; "
            f"`train.init_from={weights}` starts from them."
        )
    state = TrainingState(fit_to_data(adopt_conventions(config), train), train.categories, data, cluster)
    state.start_afresh()
    return state


def earlier_result(state: TrainingState, folder: RunFolder) -> TrainingResult | None:
    """The result of a run that has nothing left to do. A lost or damaged model, score or report is work to do."""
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


def _check_source_is_elsewhere(config: Config, folder: RunFolder) -> None:
    source = config.train.init_from and config.train.init_from.expanduser().resolve()
    if source in [path.resolve() for path in (folder.model, folder.best, *folder.bad_steps.weights())]:
        raise InputError(f"`train.init_from`: {config.train.init_from} is a file that this run would replace. {ANEW}")
