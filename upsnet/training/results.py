"""What a run leaves: its model, its best model, their scores and the report."""

import logging

from upsnet.data.splits import Split
from upsnet.evaluation.evaluate import evaluate
from upsnet.inference.predictor import Predictor
from upsnet.report import write_report
from upsnet.training.cluster import Cluster
from upsnet.training.folder import RunFolder
from upsnet.training.state import TrainingState, checksum
from upsnet.weights.model_file import save_model

log = logging.getLogger(__name__)


def validate(state: TrainingState, val: Split, cluster: Cluster, folder: RunFolder | None) -> float | None:
    """PQ in the course of training."""
    pq = _score(state, val, cluster, in_full=False)
    if folder and pq is not None:
        _keep_if_best(state, pq, folder)
    return pq


def conclude(state: TrainingState, val: Split | None, cluster: Cluster, folder: RunFolder | None) -> None:
    step, config = state.progress.step, state.config
    cluster.watchdog.note("saving the model", slow=True)
    _compare_weights(state, cluster)
    if folder:
        save_model(folder.model, state.model.state_dict(), config, state.categories)
        log.info(
            "Trained for %d steps in %.1f minutes. The model is %s", step, state.progress.seconds / 60, folder.model
        )
    if config.train.final_eval and val is not None:
        pq = _score(state, val, cluster, in_full=True)
        if folder and pq is not None and folder.best.exists():
            _keep_if_best(state, pq, folder)
        if folder:
            folder.record(step, "evaluation", f"Evaluated on {val.name}.")
    if folder:
        write_report(folder.path)
        folder.record(step, "finished", "The run has finished.")
        log.info("The report is %s", folder.path / "report.html")


def is_concluded(state: TrainingState, val: Split | None, folder: RunFolder) -> bool:
    step = state.progress.step
    scored = folder.has("evaluation", step) or val is None or not state.config.train.final_eval
    return state.share_done == 1 and folder.has("finished", step) and scored and folder.model.exists()


def _score(state: TrainingState, val: Split, cluster: Cluster, *, in_full: bool) -> float | None:
    cluster.watchdog.note(f"evaluating on {val.name}", slow=True)
    predictor = Predictor(state.model.eval(), state.config.test)
    try:
        return evaluate(predictor, val, state.config.output / "eval" if in_full else None, cluster)["pq"]
    finally:
        state.model.train()


def _keep_if_best(state: TrainingState, pq: float, folder: RunFolder) -> None:
    step = state.progress.step
    if all(pq > event["pq"] for event in folder.events if event["kind"] == "validation"):
        save_model(folder.best, state.model.state_dict(), state.config, state.categories)
        log.info("Step %d has the best PQ so far, and is kept as %s", step, folder.best)
    folder.record(step, "validation", f"PQ {pq:.2f}", pq=pq)


def _compare_weights(state: TrainingState, cluster: Cluster) -> None:
    first, *others = cluster.allgather(checksum(state.model.state_dict()))
    if drifted := [rank for rank, theirs in enumerate(others, start=1) if theirs != first]:
        log.warning(
            "The weights of ranks %s differ from those of rank 0, which are saved. Are the hosts alike?", drifted
        )
    elif others:
        log.info("The weights are identical on all %d ranks (CRC-32 %s).", cluster.size, first)
