"""Going back to the last healthy checkpoint, at half the rate, when a run has diverged."""

import logging

from upsnet.errors import DivergedError
from upsnet.training.context import Context

log = logging.getLogger(__name__)


def roll_back(run: Context) -> None:
    """Give every rank the healthy state, or raise `DivergedError` if no rollback is left."""
    state, failed = run.state, run.state.progress
    finding = f"By step {failed.step} the loss or its gradient had become non-finite, or had blown up"
    if failed.health.rollbacks >= state.config.train.max_rollbacks:
        run.cluster.barrier()  # the leader may still be writing
        tries = f"after {failed.health.rollbacks} rollbacks (`train.max_rollbacks`)"
        raise DivergedError(f"Training has diverged. {finding}, {tries}. {state.guard.likely_cause()}")
    run.cluster.watchdog.note("going back to a healthy checkpoint", slow=True)
    if run.cluster.is_leader:
        _restore_healthy(run)
        rate = state.config.train.lr * state.progress.health.lr_factor
        message = f"{finding}. Going back to step {state.progress.step}, at a peak rate of {rate:g}."
        log.warning("%s", message)
        run.folder.record(failed.step, "rollback", message)
    state.broadcast(run.cluster)
    run.saved_step = None


def _restore_healthy(run: Context) -> None:
    state, folder, failed = run.state, run.folder, run.state.progress
    if checkpoint := folder.checkpoints.newest(up_to_step=failed.health.healthy_step):
        state.restore(checkpoint.tensors, checkpoint.progress)
    else:
        state.start_afresh()
    progress = state.progress
    # A time budget is refunded only for a fresh start, or what was left of it would go to an untrained model.
    progress.seconds, progress.ended_early = failed.seconds if progress.step else 0.0, False
    progress.health.rollbacks, progress.health.scale = failed.health.rollbacks + 1, failed.health.scale
    progress.health.bad_steps, progress.health.healthy_step = 0, progress.step
    folder.rewind(progress.step)
    if checkpoint or folder.best.exists() or folder.model.exists():  # weights with no checkpoint would bar a resume
        run.save_checkpoint()
    folder.checkpoints.discard_after(progress.step)
