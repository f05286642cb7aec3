"""Saying where a skipped step went wrong, and which images could not be read."""

import logging
import math

from upsnet.errors import InputError
from upsnet.training.context import Context
from upsnet.training.guard import Verdict
from upsnet.training.records import Fault
from upsnet.training.state import TrainingState
from upsnet.training.step import Pass

log = logging.getLogger(__name__)


def report_skipped(run: Context, passes: list[Pass], verdict: Verdict) -> None:
    """Log a skipped step and leave its record. Every rank calls this with its passes, before the step is counted."""
    state, step = run.state, run.state.progress.step + 1
    faults = [fault for fault in run.cluster.allgather(_own_fault(state, passes, run.cluster.rank)) if fault]
    if not run.cluster.is_leader:
        return
    where = "; ".join(f"{fault.what} on rank {fault.rank}, with {', '.join(fault.images)}" for fault in faults)
    message = f"Step {step} is skipped: {where or 'the sum of the gradients over the ranks overflowed'}."
    if verdict is Verdict.OVERFLOW:
        message += f" The loss scale falls to {state.guard.loss_scale / 2:g}."
    run.folder.record(step, "skipped_step", message)
    if verdict is Verdict.NON_FINITE and faults:
        run.cluster.watchdog.note(f"writing the record of step {step}", slow=True)
        try:
            message += f" To find the module: upsnet replay {run.folder.bad_steps.write(state, faults)}"
        except OSError as error:
            message += f" Its record could not be written ({error})."
    log.warning("%s", message)


def count_unreadable(run: Context, passes: list[Pass]) -> None:
    """Log the images that were replaced in this step, and end the run if too many have been. Every rank calls this."""
    progress, allowed = run.state.progress, run.state.config.data.max_unreadable
    own = [problem for each in passes for problem in each.problems]
    met = dict.fromkeys(problem for problems in run.cluster.allgather(own) for problem in problems)
    new = [problem for problem in met if problem not in progress.unreadable]
    count = len(progress.unreadable) + len(new)
    if count > math.ceil(allowed * len(run.train)):
        progress.unreadable = []  # they may be mended by the time the run resumes
        run.save_checkpoint()
        run.cluster.barrier()
        raise InputError(
            f"{count} of the {len(run.train)} training images are unreadable, over `data.max_unreadable`={allowed}. "
            f"`upsnet check-data` lists them all; mend them and run again to resume. The latest: {[*met][-1]}"
        )
    progress.unreadable += new
    if run.cluster.is_leader:
        for problem in new:
            log.warning("Skipping an unreadable image (%d so far): %s", count, problem)
            run.folder.record(progress.step + 1, "unreadable_image", problem)


def _own_fault(state: TrainingState, passes: list[Pass], rank: int) -> Fault | None:
    for each in passes:
        metrics = dict(zip(state.metric_names, each.metrics.tolist(), strict=True))
        losses = [
            f"{name} is {value}"
            for name, value in metrics.items()
            if name.endswith("_loss") and not math.isfinite(value)
        ]
        proposals = [f"{count:.0f} proposals are not finite"] if (count := metrics["non_finite_proposals"]) else []
        if found := losses + proposals:
            return Fault(rank, found[0], each.images, [list(each.numbers)])
    if state.gradients.own_part_was_finite():
        return None
    images = [image for each in passes for image in each.images]
    return Fault(rank, "the gradient is not finite", images, [list(each.numbers) for each in passes])
