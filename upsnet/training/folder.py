"""The run's folder, which only rank 0 touches, and only one run at a time."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from upsnet.config import Config
from upsnet.errors import InputError
from upsnet.storage.atomic import write_text
from upsnet.training.checkpoint import Checkpoints

log = logging.getLogger(__name__)
FORMAT_VERSION = 1  # of the two .jsonl files; the event `started` states it
LOCK_SECONDS = 6  # the ranks of a launcher that was killed live on for five


class JsonLines:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[dict[str, Any]]:
        """The complete lines: a crash can tear the last, and a power cut can leave zeros in it."""
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        return [json.loads(line) for line in lines if line.startswith(b"{") and line.endswith(b"}\n")]

    def write(self, rows: list[dict[str, Any]]) -> None:
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in rows))

    def append(self, row: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def sync(self) -> None:
        with self.path.open("ab") as file:
            os.fsync(file.fileno())


class RunFolder:
    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path = path
        self.model, self.best, self.stop = path / "model.safetensors", path / "best.safetensors", path / "STOP"
        self.bad_steps = path / "bad_steps"
        self.checkpoints = Checkpoints(path / "checkpoints", fingerprint)
        self.metrics, self._event_file = JsonLines(path / "metrics.jsonl"), JsonLines(path / "events.jsonl")
        self._lock = FileLock(path / ".lock")
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=LOCK_SECONDS)
        except Timeout as error:
            raise InputError(
                f"{path} is in use by another run. Choose another `output`, or stop that run with `touch {self.stop}`."
            ) from error
        except OSError as error:
            raise InputError(f"`output`: cannot write to {path} ({error.strerror}). Choose another folder.") from error
        self.events = self._event_file.read()

    def close(self) -> None:
        self._lock.release()

    def begin(self, config: Config, step: int) -> None:
        """Get ready to train on from `step`, clearing what an earlier attempt left beyond it."""
        for folder in (self.path, self.checkpoints.folder, self.bad_steps):
            for unfinished in (*folder.glob(".*.partial"), *folder.glob(".tmp*")):
                unfinished.unlink()
        write_text(self.path / "config.yaml", config.to_yaml())
        self.rewind(step)
        if step == 0:
            self.events = []
            for stale in (self.best, *self.bad_steps.glob("step-*.json"), *self.bad_steps.glob("weights-*")):
                stale.unlink(missing_ok=True)
        self._event_file.write(self.events)

    def rewind(self, step: int) -> None:
        self.metrics.write([row for row in self.metrics.read() if row["step"] <= step])

    def record(self, step: int, kind: str, message: str, **values: Any) -> None:
        """Add an event, unless these steps are being repeated after a crash and it is there already."""
        event = {"step": step, "kind": kind, "message": message, **values}
        if event not in self.events:
            self.events.append(event)
            self._event_file.append(event)

    def has(self, kind: str, step: int) -> bool:
        return any(event["kind"] == kind and event["step"] == step for event in self.events)
