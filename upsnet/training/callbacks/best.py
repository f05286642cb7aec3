"""Keeping the model with the highest PQ, and ending a run that no longer finds a better one."""

import logging
from itertools import takewhile
from typing import Any

from upsnet.storage.ownership import set_aside
from upsnet.training.callbacks.events import Callback, Metrics
from upsnet.training.folder import RunFolder
from upsnet.training.state import TrainingState

log = logging.getLogger(__name__)


class BestModel(Callback):
    """Records each validation among the run's events, and keeps the best as `best.safetensors`."""

    def __init__(self, state: TrainingState, folder: RunFolder) -> None:
        self._state, self._folder = state, folder

    def on_validation(self, step: int, metrics: Metrics) -> None:
        folder, data, pq = self._folder, self._state.data.val, metrics["pq"]
        newest_first = reversed(folder.validations(data))
        rivals = [*takewhile(lambda event: event.get("images") in (None, metrics["images"]), newest_first)]
        if not folder.best.exists() or all(pq > event["pq"] for event in rivals):
            if not rivals and folder.best.exists():
                log.info("The best model on other images is kept as %s", set_aside(folder.best))
            try:
                folder.save_best(self._state)
            except OSError as error:
                log.warning("%s could not be written (%s), so this validation does not count.", folder.best, error)
                return
            log.info("That is the best so far, and is kept as %s", folder.best)
        folder.record(step, "validation", f"PQ {pq:.2f}", **metrics, data=data)


class Patience(Callback):
    """Ends the run after `train.patience` validations without a higher PQ. It comes after `BestModel`."""

    def __init__(self, state: TrainingState, folder: RunFolder) -> None:
        self._state, self._folder = state, folder

    def on_start(self, step: int) -> bool:
        return self._has_run_out(step)

    def on_validation(self, step: int, metrics: Metrics) -> bool:
        return self._has_run_out(step)

    def _has_run_out(self, step: int) -> bool:
        patience = self._state.config.train.patience
        history: list[dict[str, Any]] = []
        for event in self._folder.validations(self._state.data.val):
            if event["step"] <= step:  # after a crash or a rollback, a step's new score replaces those from there on
                history = [*(earlier for earlier in history if earlier["step"] < event["step"]), event]
        if not patience or not history or not self._state.goes_on:
            return False
        best = max(history, key=lambda event: event["pq"])
        if len(history) - 1 - history.index(best) < patience:
            return False
        log.info("PQ has not risen since step %d, so the run ends here (`train.patience`=%d).", best["step"], patience)
        return True
