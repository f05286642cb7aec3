"""The run's curves for TensorBoard.

Its own writer has a thread that fails for good on a full disk, and takes the run with it. So we only use its encoders.
"""

import io
import time
from pathlib import Path
from typing import Any

from upsnet.training.callbacks.charts import Chart
from upsnet.training.callbacks.events import Metrics
from upsnet.training.logs import LogFile


class TensorBoard(Chart):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_start(self, step: int) -> None:
        """Begin a file, whose first events tell TensorBoard to forget the points after `step`."""
        self._file = LogFile(self._folder / f"events.out.tfevents.{time.time():.6f}.upsnet")
        self._write(file_version="brain.Event:2")
        self._write(step=step + 1, session_log={"status": "START"})

    def plot(self, step: int, values: Metrics) -> None:
        self._write(step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]})

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # slow to import, and only the leader needs it
        from tensorboard.summary.writer.record_writer import RecordWriter

        RecordWriter(record := io.BytesIO()).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.append(record.getvalue())
