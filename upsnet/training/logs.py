"""What a run says as it goes: `train.log`, `metrics.jsonl`, TensorBoard and the progress bar."""

import logging
import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from upsnet.config import TrainConfig
from upsnet.console import Bar, progress
from upsnet.training.failure import describe
from upsnet.training.folder import RunFolder
from upsnet.training.state import TrainingState

log = logging.getLogger(__name__)
LONGEST_SILENCE_SECONDS = 60


class TrainLog(logging.Handler):
    """`train.log`. It holds records back until the run knows that the folder is its to write in."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._path: Path | None = None
        self._held: list[str] = []

    def open(self, path: Path) -> None:
        self._path = path
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self._held.append(self.format(record) + "\n")
        self.flush()

    def flush(self) -> None:
        if self._path is None or not self._held:
            return
        try:
            with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(self._held)
        except OSError:
            return  # the console has shown them, and they are held until the disk has room
        self._held.clear()

    @contextmanager
    def attached(self) -> Iterator["TrainLog"]:
        logger = logging.getLogger("upsnet")
        logger.addHandler(self)
        try:
            yield self
        except BaseException as error:  # of a lone process; whoever called it tells the console
            self.handle(logging.makeLogRecord({"msg": describe(error).message, "levelname": "ERROR"}))
            raise
        finally:
            logger.removeHandler(self)


class _Mark(NamedTuple):
    time: float
    step: int
    done: float


class MetricsLog:
    """Rank 0's account of one stretch of training, from a start, a resume or a rollback."""

    def __init__(self, folder: RunFolder, state: TrainingState, bar: Bar) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import, and only rank 0 needs it

        self._folder, self._state, self._bar = folder, state, bar
        self._board = SummaryWriter(str(folder.path / "tensorboard"), purge_step=state.progress.step + 1)
        self._start = self._last_line = self._mark()
        self._data_seconds = 0.0

    def follow(self, loss: float, lr: float, data_seconds: float) -> None:
        """Called after every step, with how long the average rank waited for its loader."""
        self._data_seconds += data_seconds
        self._bar.update(round(self._state.share_done * bar_length(self._state.config.train)), f"loss {loss:.3f}")
        if time.monotonic() - self._last_line.time > LONGEST_SILENCE_SECONDS and not self._state.log_is_due:
            self._say(loss, lr)

    def write(self, means: Mapping[str, float], lr: float) -> None:
        # Timings stay out of metrics.jsonl, which is thus the same for every run of a recipe.
        self._folder.metrics.append({"step": self._state.progress.step, "lr": lr, **means})
        self.plot({"lr": lr, **means})
        self._say(means["loss"], lr)

    def plot(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._board.add_scalar(name, value, self._state.progress.step)

    def close(self) -> None:
        self._board.close()

    def _mark(self) -> _Mark:
        return _Mark(time.monotonic(), self._state.progress.step, self._state.share_done)

    def _say(self, loss: float, lr: float) -> None:
        start, last, now = self._start, self._last_line, self._mark()
        speed = (now.step - last.step) * self._state.config.train.batch_size / (now.time - last.time)
        waiting = self._data_seconds / (now.time - last.time)
        left = timedelta(seconds=round((now.time - start.time) * (1 - now.done) / (now.done - start.done)))
        line = "step %d (%.0f%%)  loss %.4f  lr %.3g  %.2f images/s  waiting for data %.0f%%  ETA %s"
        log.info(line, now.step, 100 * now.done, loss, lr, speed, 100 * waiting, left)
        self.plot({"images_per_second": speed, "data_wait": waiting})
        self._last_line, self._data_seconds = now, 0.0


def bar_length(config: TrainConfig) -> int:
    """In steps or in seconds."""
    return config.steps if config.minutes is None else math.ceil(60 * config.minutes)


@contextmanager
def metrics_log(folder: RunFolder, state: TrainingState) -> Iterator[MetricsLog]:
    length = bar_length(state.config.train)
    title = "Training" if state.config.train.minutes is None else "Training, in seconds"
    # Off a terminal, the lines of the log stand in for the bar.
    with (
        progress(length, title, completed=round(state.share_done * length), visible=sys.stderr.isatty()) as bar,
        closing(MetricsLog(folder, state, bar)) as metrics,
    ):
        yield metrics
