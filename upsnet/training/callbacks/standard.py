"""The callbacks that every run has."""

from upsnet.training.callbacks.best import BestModel, Patience
from upsnet.training.callbacks.events import Callback, Metrics
from upsnet.training.callbacks.progress import ProgressLog
from upsnet.training.callbacks.tensorboard import TensorBoard
from upsnet.training.callbacks.trackers import TRACKERS
from upsnet.training.folder import RunFolder
from upsnet.training.state import TrainingState


def standard_callbacks(state: TrainingState, folder: RunFolder) -> list[Callback]:
    board = TensorBoard(folder.path / "tensorboard")
    trackers = [TRACKERS[name](state.config, folder) for name in state.config.train.trackers]
    return [
        MetricsFile(folder),
        board,
        ProgressLog(state, charts=[board, *trackers]),
        BestModel(state, folder),
        Patience(state, folder),
        *trackers,
    ]


class MetricsFile(Callback):
    """`metrics.jsonl`. Timings stay out of it, so it is the same for every run of a recipe."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def on_means(self, step: int, metrics: Metrics) -> None:
        self._folder.metrics.append({"step": step, **metrics})
