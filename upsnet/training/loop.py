"""The training loop, and its recovery from bad steps, unreadable images and divergence.

Every rank runs it. They all take the same branches, because they decide only on numbers that were summed over the
ranks.
"""

import logging
import math
import signal
from collections.abc import Sequence

from upsnet.data.dataset.loader import Loader
from upsnet.errors import DivergedError, InputError
from upsnet.training.bad_steps import Fault
from upsnet.training.guard import StepVerdict
from upsnet.training.hooks import Context, Hook
from upsnet.training.signals import SIGUSR1
from upsnet.training.state import TrainingState, all_finite
from upsnet.training.step import MicroBatch, RankStatus, Stepper, StepResult

log = logging.getLogger(__name__)


class Loop:
    def __init__(self, run: Context, loader: Loader, hooks: Sequence[Hook]) -> None:
        self._run, self._state, self._hooks = run, run.state, hooks
        self._stepper = Stepper(run.state, loader, run.cluster)

    def train(self) -> None:
        """Take steps until the run has finished with sound weights, and roll back whenever it has diverged."""
        while True:
            for hook in self._hooks:
                hook.before_steps()
            self._run.stopwatch.lap()
            while self._state.should_continue:
                self._step()
            if not self._state.guard.diverged and self._weights_are_sound():
                break
            _roll_back(self._run)
        for hook in self._hooks:
            hook.after_steps()

    def _step(self) -> None:
        state, progress = self._state, self._state.progress
        micro_batches, result, verdict = self._attempt(progress.step)
        if result.status.callback_ends_run:  # it asked after the previous step, which is therefore the last
            progress.ended_early = True
            return
        if result.status.unreadable_images:
            _count_unreadable(self._run, micro_batches)
        if verdict.skips:
            _report_skipped(self._run, micro_batches, verdict)
        else:
            state.update(result.gradient_norm)
        if state.teacher:
            state.teacher.follow(progress.updates, self._run.cluster)
        state.guard.remember(verdict, progress.step, result.metrics["loss"])
        progress.step += 1
        progress.seconds += result.status.seconds
        for hook in self._hooks:
            hook.after_step(result, verdict)

    def _attempt(self, step: int) -> tuple[list[MicroBatch], StepResult, StepVerdict]:
        """Compute and judge the gradient of the batch that follows `step` steps, without applying it."""
        micro_batches = self._stepper.accumulate(step)
        result = self._stepper.allreduce(micro_batches, self._status(micro_batches))
        loss, bad_proposals = result.metrics["loss"], result.metrics.get("non_finite_proposals", 0)
        return micro_batches, result, self._state.guard.judge(loss, result.gradient_norm, bad_proposals)

    def _status(self, micro_batches: list[MicroBatch]) -> RankStatus:
        run, is_leader, received = self._run, self._run.cluster.is_leader, self._run.requests.received
        return RankStatus(
            seconds=run.stopwatch.lap() if is_leader else 0.0,
            data_seconds=sum(each.data_seconds for each in micro_batches),
            unreadable_images=sum(len(each.problems) for each in micro_batches),
            callback_ends_run=run.callbacks.end_requested,
            hosts_changed=run.cluster.hosts_changed,
            stop_file=is_leader and run.folder.stop.exists(),
            sigusr1=received is not None and received == SIGUSR1,
            sigterm=received == signal.SIGTERM,
            sigint=received == signal.SIGINT,
        )

    def _weights_are_sound(self) -> bool:
        """Check the final weights. If the last steps were bad, run a batch that was good before."""
        health = self._state.progress.health
        if health.last_good_step < 0 or not all_finite(self._state.tensors()):
            return False
        if health.bad_steps == 0:
            return True
        _, _, verdict = self._attempt(health.last_good_step)
        return verdict in (StepVerdict.GOOD, StepVerdict.OVERFLOW)


def _report_skipped(run: Context, micro_batches: list[MicroBatch], verdict: StepVerdict) -> None:
    """Log a skipped step and write its record. Every rank must call this, before the step is counted."""
    state, step = run.state, run.state.progress.step + 1
    faults = [fault for fault in run.cluster.allgather(_own_fault(state, micro_batches, run.cluster.rank)) if fault]
    if not run.cluster.is_leader:
        return
    where = "; ".join(f"{fault.what} on rank {fault.rank}, with {', '.join(fault.images)}" for fault in faults)
    message = f"Step {step} is skipped: {where or 'the sum of the gradients over the ranks overflowed'}."
    if verdict is StepVerdict.OVERFLOW:
        message += f" The loss scale falls to {state.guard.loss_scale / 2:g}."
    run.folder.record(step, "skipped_step", message)
    if verdict is StepVerdict.NON_FINITE and faults:
        run.cluster.watchdog.note(f"writing the record of step {step}", slow=True)
        try:
            message += f" To find the module: upsnet replay {run.folder.bad_steps.write(state, faults)}"
        except OSError as error:
            message += f" Its record could not be written ({error})."
    log.warning("%s", message)


def _count_unreadable(run: Context, micro_batches: list[MicroBatch]) -> None:
    """Log this step's unreadable images, and end the run if there are too many. Every rank must call this."""
    progress, allowed = run.state.progress, run.state.config.data.max_unreadable
    own = [problem for each in micro_batches for problem in each.problems]
    met = dict.fromkeys(problem for problems in run.cluster.allgather(own) for problem in problems)
    new = [problem for problem in met if problem not in progress.unreadable]
    count = len(progress.unreadable) + len(new)
    images = len({*run.train.paths(), *run.unlabelled.files}) if run.unlabelled else len(run.train)
    if count > math.ceil(allowed * images):
        progress.unreadable = []  # they may be mended by the time the run resumes
        run.save_checkpoint()
        run.cluster.barrier()
        raise InputError(
            f"{count} of the {images} training images are unreadable, over `data.max_unreadable`={allowed}. "
            f"`upsnet check-data` lists them all; mend them and run again to resume. The latest: {[*met][-1]}"
        )
    progress.unreadable += new
    if run.cluster.is_leader:
        for problem in new:
            log.warning("Skipping an unreadable image (%d so far): %s", count, problem)
            run.folder.record(progress.step + 1, "unreadable_image", problem)


def _own_fault(state: TrainingState, micro_batches: list[MicroBatch], rank: int) -> Fault | None:
    """Return the first non-finite loss, proposal or gradient on this rank, or None if it had none."""
    for each in micro_batches:
        metrics = dict(zip(state.metric_names, each.metrics.tolist(), strict=True))
        losses = [
            f"{name} is {value}"
            for name, value in metrics.items()
            if name.endswith("_loss") and not math.isfinite(value)
        ]
        proposals = [f"{count:.0f} proposals are not finite"] if (count := metrics.get("non_finite_proposals")) else []
        if found := losses + proposals:
            return Fault(rank, found[0], each.images, [list(each.numbers)])
    if state.gradients.own_part_was_finite():
        return None
    images = [image for each in micro_batches for image in each.images]
    return Fault(rank, "the gradient is not finite", images, [list(each.numbers) for each in micro_batches])


def _roll_back(run: Context) -> None:
    """Take all ranks back to the last healthy checkpoint at half the rate, or raise `DivergedError`."""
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
