"""What a run leaves: its model, that model's scores and the report."""

import logging
from typing import Any

from upsnet.config import Config
from upsnet.distributed.devices import peak_memory
from upsnet.evaluation.evaluate import evaluate_run
from upsnet.report import write_report
from upsnet.storage.integrity import tensor_checksum
from upsnet.training.context import Context
from upsnet.training.folder import MODEL
from upsnet.training.result import TrainingResult
from upsnet.training.tuning import tune_best_model, tuned_config
from upsnet.training.validation import Validation, predictor_for

log = logging.getLogger(__name__)


def conclude(run: Context, validation: Validation | None) -> TrainingResult:
    """Write the model and the report. A finished model is tuned and evaluated; any other is marked unfinished."""
    state, cluster, step, folder = run.state, run.cluster, run.state.progress.step, run.state.config.output
    config = tuned_config(run)
    cluster.watchdog.note("saving the model", slow=True)
    _compare_weights(run)
    if cluster.is_leader:
        run.folder.save_model(state, config)
        if state.is_finished:
            line = "Trained for %d steps in %.1f minutes, with peak memory %.1f GB. The model is %s"
            log.info(line, step, state.progress.seconds / 60, peak_memory(cluster.device) / 1e9, folder / MODEL)
        else:
            log.info("The unfinished model is %s", folder / MODEL)
    metrics = {}
    if state.is_finished:
        metrics = _evaluate(run, config)
        if validation:  # the curve and the best model are judged under the same settings throughout
            validation.score_the_end(metrics if config.test == state.config.test else {})
        tune_best_model(run, config)
    result = TrainingResult(folder, folder / MODEL, metrics, state.is_finished)
    if cluster.is_leader:
        log.info("The report is %s", write_report(folder))
        if state.is_finished:
            run.folder.record(step, "finished", "The run has finished.")
            run.folder.stop.unlink(missing_ok=True)  # it came too late, and must not stop a longer run
        run.callbacks.on_end(result)
    cluster.barrier()  # so that the files are there when any rank returns
    return result


def _evaluate(run: Context, config: Config) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    if config.train.final_eval and run.val is not None:
        with predictor_for(run, f"evaluating on {run.val.name}", config.test) as predictor:
            metrics = evaluate_run(
                predictor, tensor_checksum(run.state.model.state_dict()), run.val, config, run.cluster
            )
        if run.cluster.is_leader:
            run.folder.record(run.state.progress.step, "evaluation", f"Evaluated on {run.val.name}.")
    return metrics


def _compare_weights(run: Context) -> None:
    first, *others = run.cluster.allgather(tensor_checksum(run.state.model.state_dict()))
    if drifted := [rank for rank, theirs in enumerate(others, start=1) if theirs != first]:
        log.warning(
            "The weights of ranks %s differ from those of rank 0, which are saved. Are the hosts alike?", drifted
        )
    elif others:
        log.info("The weights are identical on all %d ranks (CRC-32 %s).", run.cluster.size, first)
