"""The run's folder. Only the leader touches it, and a lock keeps a second run out."""

import logging
from itertools import takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from upsnet.config import Config
from upsnet.data.learnt import record_of
from upsnet.data.split import Split
from upsnet.errors import InputError
from upsnet.storage.atomic import remove_partial_files
from upsnet.storage.integrity import tensor_checksum
from upsnet.storage.ownership import RUN_FILES, OutputFolder, is_run_folder, set_aside
from upsnet.training.bad_steps import BadStepRecords
from upsnet.training.checkpoint import Checkpoints
from upsnet.training.fine_tuning import source_model
from upsnet.training.logs import JsonLines
from upsnet.training.state import TrainingState
from upsnet.weights.model_file import StoredModel, model_bytes, read_model

log = logging.getLogger(__name__)
FORMAT_VERSION = 1  # of the two .jsonl files; the event `started` states it
LOCK_SECONDS = 6  # the ranks of a launcher that was killed live on for five
MODEL, BEST, STOP, LOCK = "model.safetensors", "best.safetensors", "STOP", ".lock"


class FolderInUse(InputError):
    pass


class RunFolder:
    def __init__(self, path: Path, lock_seconds: float = LOCK_SECONDS) -> None:
        self.path = path
        self.model, self.best, self.stop = path / MODEL, path / BEST, path / STOP
        self.checkpoints, self.bad_steps = Checkpoints(path / "checkpoints"), BadStepRecords(path / "bad_steps")
        self._learnt = ""
        self._check_ownership()
        self._lock = FileLock(path / LOCK)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=lock_seconds)
        except Timeout as error:
            raise FolderInUse(
                f"{path} is in use by another run. Choose another `output`, or stop that run with `touch {self.stop}`."
            ) from error
        except OSError as error:
            raise InputError(f"`output`: cannot write to {path} ({error.strerror}). Choose another folder.") from error
        self.metrics, self.events = JsonLines(path / "metrics.jsonl"), JsonLines(path / "events.jsonl")

    def close(self) -> None:
        self._lock.release()

    @property
    def files(self) -> OutputFolder:
        """The list of the files that we wrote. It is read each time, because `upsnet eval` may write here too."""
        return OutputFolder(self.path)

    def begin(self, state: TrainingState) -> None:
        """Prepare to train on from the state's step, and clear what an earlier attempt left beyond it."""
        step = state.progress.step
        remove_partial_files(self.path, RUN_FILES.__contains__)
        self.checkpoints.remove_partial_files()
        self.bad_steps.remove_partial_files()
        files = self.files
        files.write_text("config.yaml", state.config.to_yaml())
        for name in ("train.log", "metrics.jsonl", "events.jsonl"):
            files.claim(name)
        self.rewind(step)
        if step == 0 and not self.best.exists():
            self.bad_steps.remove_records()
            self.events.records = []
        self.events.replace(self.events.records)

    def remember(self, train: Split, state: TrainingState) -> None:
        """Have the model files record these training images, and those that the weights have learnt before."""
        if state.config.data.copies != "scored":
            sources = state.config.train.init_from, state.config.train.teacher
            files = [*sources, *([self.model, self.best] if state.progress.step else [])]
            self._learnt = record_of(train, (model.learnt for model in map(source_model, files) if model))

    def rewind(self, step: int) -> None:
        """Drop the lines of `metrics.jsonl` after `step`."""
        self.metrics.replace([line for line in self.metrics.records if line.get("step", 0) <= step])

    def record(self, step: int, kind: str, message: str, **values: Any) -> None:
        """Add an event, unless these steps are being repeated after a crash and it is there already."""
        event = {"step": step, "kind": kind, "message": message, **values}
        if event not in self.events.records:
            self.events.append(event)

    def events_of(self, kind: str, **values: Any) -> list[dict[str, Any]]:
        """List the events of a kind that have these values, oldest first."""
        wanted = {"kind": kind, **values}
        return [event for event in self.events.records if all(event.get(k) == v for k, v in wanted.items())]

    def validations(self, identity: str | None) -> list[dict[str, Any]]:
        """List the validation events since the run last had other data than `identity`, oldest first."""
        newest_first = reversed(self.events_of("validation"))
        return [*takewhile(lambda event: event.get("data") == identity, newest_first)][::-1]

    def save_checkpoint(self, state: TrainingState) -> bool:
        """Save a checkpoint and return whether that worked. If not, the earlier ones stand and the run may go on."""
        self.metrics.file.flush(to_disk=True)  # so that no checkpoint is ahead of its metrics
        return self.checkpoints.save(state)

    def save_model(self, state: TrainingState, config: Config) -> None:
        """Write `model.safetensors`. Other weights there are replaced only if they are unfinished and older."""
        old, step = self.read(self.model), state.progress.step
        self._remove_report()
        superseded = old is None or (old.unfinished and (old.step or 0) < step)
        if old and not superseded and old.checksum != tensor_checksum(state.model.state_dict()):
            log.info("The earlier model is kept as %s", set_aside(self.model))
        self._write(MODEL, state, config, unfinished=not state.is_finished)

    def save_best(self, state: TrainingState) -> None:
        self._write(BEST, state, state.config, unfinished=False)

    def rewrite_best(self, best: StoredModel) -> None:
        content = model_bytes(best.state, best.config, best.categories, step=best.step, learnt=best.learnt)
        self.files.write_bytes(BEST, content)

    @staticmethod
    def read(path: Path) -> StoredModel | None:
        """Read one of the run's model files. Return None if it is missing or damaged; a damaged one is set aside."""
        try:
            return read_model(path) if path.exists() else None
        except InputError as error:
            log.warning("%s It is now %s.", error, set_aside(path, "damaged").name)
            return None

    def _remove_report(self) -> None:
        """Remove the report, so that not even a crash leaves it beside a model that it does not describe."""
        files = self.files
        if files.has_changed("report.html"):
            log.warning("The report was edited or damaged, and is kept as %s", set_aside(self.path / "report.html"))
        files.remove("report.html")

    def _write(self, name: str, state: TrainingState, config: Config, unfinished: bool) -> None:
        weights, step = state.model.state_dict(), state.progress.step
        content = model_bytes(weights, config, state.categories, step=step, unfinished=unfinished, learnt=self._learnt)
        self.files.write_bytes(name, content)

    def _check_ownership(self) -> None:
        """Refuse a folder in which the run would replace a file of the user's."""
        in_the_way = [*self.checkpoints.foreign_files()]
        if (lock := self.path / LOCK).is_file() and lock.stat().st_size:  # taking a lock empties its file
            in_the_way.append(lock)
        if not is_run_folder(self.path) and not self.checkpoints.steps():
            in_the_way += [*self.bad_steps.files(), *[self.stop] * self.stop.exists()]
        names = [*RUN_FILES, *(path.relative_to(self.path).as_posix() for path in in_the_way)]
        self.files.check(names, subfolders=["checkpoints", "bad_steps", "tensorboard", "eval"])
