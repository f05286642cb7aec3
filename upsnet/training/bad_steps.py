"""Saying where a skipped step went wrong, and leaving a record of it that `upsnet replay` can rerun."""

import json
import logging
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from upsnet.config.loading import flatten, updated
from upsnet.storage.atomic import write_text
from upsnet.training.cluster import Cluster
from upsnet.training.folder import RunFolder
from upsnet.training.guard import Verdict
from upsnet.training.state import TrainingState
from upsnet.training.step import Outcome
from upsnet.weights.model_file import save_model

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
KEPT_RECORDS, KEPT_WEIGHTS = 100, 2


@dataclass(frozen=True)
class Fault:
    rank: int
    what: str
    images: list[str]
    passes: list[list[int]]  # the sample numbers of each pass under suspicion


def report_skipped(
    state: TrainingState, outcome: Outcome, verdict: Verdict, cluster: Cluster, folder: RunFolder | None
) -> None:
    """Every rank calls this, before the step is counted."""
    step = state.progress.step + 1
    faults = [fault for fault in cluster.allgather(_own_fault(state, outcome, cluster.rank)) if fault]
    if folder is None:
        return
    where = "; ".join(f"{fault.what} on rank {fault.rank}, with {', '.join(fault.images)}" for fault in faults)
    message = f"Step {step} is skipped: {where or 'the sum of the gradients over the ranks overflowed'}."
    if verdict is Verdict.OVERFLOW:
        message += f" The loss scale falls to {state.guard.loss_scale / 2:g}."
    folder.record(step, "skipped_step", message)
    if verdict is Verdict.NON_FINITE and faults:
        try:
            message += f" To find the module: upsnet replay {_write_record(folder.bad_steps, state, faults)}"
        except OSError as error:
            message += f" Its record could not be written ({error})."
    log.warning("%s", message)


def _own_fault(state: TrainingState, outcome: Outcome, rank: int) -> Fault | None:
    for each in outcome.passes:
        metrics = {name: value.item() for name, value in each.metrics.items()}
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
    images = [image for each in outcome.passes for image in each.images]
    return Fault(rank, "the gradient is not finite", images, [list(each.numbers) for each in outcome.passes])


def _write_record(folder: Path, state: TrainingState, faults: list[Fault]) -> Path:
    progress = state.progress
    # A skipped step changes no weights, so those in a row share a file. A rollback leads to other weights.
    weights = folder / f"weights-{progress.health.rollbacks}-{progress.updates:08d}.safetensors"
    if not weights.exists():
        save_model(weights, state.model.state_dict(), state.config, state.categories)
    data = dict(flatten(state.config.data.model_dump(), "data."))
    config = updated(state.config, {key: value.resolve() for key, value in data.items() if isinstance(value, Path)})
    record: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "step": progress.step + 1,
        "faults": [asdict(fault) for fault in faults],
        "weights": weights.name,
        "loss_scale": state.guard.loss_scale,
        "config": config.model_dump(mode="json"),
    }
    path = folder / f"step-{progress.step + 1:08d}.json"
    write_text(path, json.dumps(record, indent=1))
    for pattern, kept in (("step-*.json", KEPT_RECORDS), ("weights-*.safetensors", KEPT_WEIGHTS)):
        for old in oldest_first(folder, pattern)[:-kept]:
            old.unlink()
    return path


def oldest_first(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(pattern), key=lambda path: (path.stat().st_mtime_ns, path.name))
