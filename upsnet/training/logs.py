"""A run's log files. They never end the run: lines that a full disk refuses are held until it has room."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from upsnet.console import printable
from upsnet.distributed.failure import Failure
from upsnet.storage.atomic import replacing
from upsnet.storage.integrity import with_checksum
from upsnet.storage.migrations.results import read_run_log

log = logging.getLogger(__name__)


class LogFile:
    """A file to append to, which keeps in memory whatever it could not write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._held = bytearray()
        self._replaces = self._has_warned = False

    def append(self, content: bytes) -> None:
        self._held += content
        self.flush()

    def replace(self, content: bytes) -> None:
        self._held, self._replaces = bytearray(content), True
        self.flush()

    def flush(self, *, to_disk: bool = False) -> None:
        """Write what is held. With `to_disk`, also sync the file, so that a power cut cannot lose it."""
        try:
            if self._replaces:
                with replacing(self.path) as partial:
                    partial.write_bytes(self._held)
                self._held, self._replaces = bytearray(), False
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                while self._held:
                    del self._held[: file.write(self._held)]
                if to_disk:
                    os.fsync(file.fileno())
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("%s cannot be written (%s). Its lines are held until it can.", self.path, error.strerror)


class JsonLines:
    """A .jsonl file with a checksum on each line. `records` holds the undamaged ones."""

    def __init__(self, path: Path) -> None:
        self.file, self.records = LogFile(path), read_run_log(path)

    def append(self, record: dict[str, Any]) -> None:
        self.records.append(record)
        self.file.append(_line(record))

    def replace(self, records: list[dict[str, Any]]) -> None:
        self.records = records
        self.file.replace(b"".join(map(_line, records)))


def _line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(with_checksum(record)).encode() + b"\n"


class TrainLog(logging.Handler):
    """The handler of `train.log`. It holds records back until the run has locked its folder and calls `open`."""

    def __init__(self, memory_advice: str) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._memory_advice = memory_advice
        self._file: LogFile | None = None
        self._early: list[bytes] = []

    def open(self, path: Path) -> None:
        if self._file is None:
            self._file = LogFile(path)
            self._file.append(b"".join(self._early))

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{printable(self.format(record))}\n".encode()
        (self._early if self._file is None else self._file).append(line)

    @contextmanager
    def attached(self) -> Iterator["TrainLog"]:
        """Receive the package's log during a block, and the error that ends the block."""
        logger = logging.getLogger("upsnet")
        logger.addHandler(self)
        try:
            yield self
        except BaseException as error:  # whoever catches it tells the console
            message = Failure.of(error, self._memory_advice).message
            self.handle(logging.makeLogRecord({"msg": message, "levelname": "ERROR"}))
            raise
        finally:
            logger.removeHandler(self)
            self.close()
