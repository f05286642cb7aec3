"""The served model, and the queue and threads that feed it."""

import asyncio
import json
import logging
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from upsnet.config import Config, override
from upsnet.errors import remedies
from upsnet.inference.loading import build_predictor, configure, read_weights
from upsnet.inference.prediction import Prediction
from upsnet.inference.predictor import Predictor
from upsnet.inference.provenance import inference_settings
from upsnet.io.images import MAX_SIDE, ImageTooLarge, decode_pixels
from upsnet.serving import Limits

log = logging.getLogger(__name__)

T = TypeVar("T")

_TURNS = 3  # while the model runs on one image, the next is decoded and the last is encoded
_STALE = "The earlier model stays in use, as the new one cannot be loaded."
_MEMORY_ADVICE = "Send a smaller image, or start the server with a lower `test.size`, `test.scale` or `test.tile`."


@dataclass(frozen=True)
class Model:
    predictor: Predictor
    version: str  # which changes with the weights and the settings
    warning: str = ""  # says that its file was replaced by one that cannot be loaded


class Worker:
    """Runs the model for one request at a time, off the event loop, and follows its file when that is replaced."""

    def __init__(self, weights: Path, device: str | None, settings: Sequence[str], limits: Limits) -> None:
        self.limits, self._weights, self._device, self._settings = limits, weights, device, settings
        self._stamp, self._loading = self._file_stamp(), threading.Lock()
        # Each thread that ran torch would start a pool of its own. Once there are more such threads than cores, OpenMP
        # has them sleep between operations, which slows the model. So this one loads it too.
        self._model_thread = ThreadPoolExecutor(1)
        self._model = self._model_thread.submit(self._load).result()
        self._queued, self._turns = 0, asyncio.Semaphore(_TURNS)
        self._threads = ThreadPoolExecutor(_TURNS)

    def model(self) -> Model:
        """Return the model, after loading its file again if that has changed."""
        with self._loading:
            if (stamp := self._file_stamp()) not in (None, self._stamp):
                self._stamp = stamp
                try:
                    self._model = self._model_thread.submit(self._load).result()
                    log.info("%s has changed. Its version is now %s.", self._weights, self._model.version)
                except Exception as error:  # it may be half copied, and is tried again at its next change
                    log.warning("%s %s", _STALE, error)
                    self._model = replace(self._model, warning=_STALE)
            return self._model

    @contextmanager
    def place(self) -> Iterator[None]:
        """Hold a place in the queue, or refuse the request. Take it before reading an image, to bound the memory."""
        if self._queued >= self.limits.queue:
            reason = f"The server is busy with {self._queued} requests (`--queue`). Try again shortly."
            raise HTTPException(503, reason, {"Retry-After": "1"})
        self._queued += 1
        try:
            yield
        finally:
            self._queued -= 1

    async def run(self, request: Request, job: Callable[[], T]) -> T:
        """Run a job on a thread in its turn, unless the client has left by then."""
        async with self._turns:
            if await request.is_disconnected():
                raise ClientDisconnect
            with remedies(_MEMORY_ADVICE):
                return await asyncio.wrap_future(self._threads.submit(job))

    def predict(self, model: Model, content: bytes, name: str, score_threshold: float | None = None) -> Prediction:
        """Return the prediction for an image file's bytes. Call it within a job. `name` is for messages."""
        try:
            predictor, pixels = model.predictor, decode_pixels(content, name, self.limits.pixels)
        except ImageTooLarge as error:
            limits = f"{self.limits.pixels:,} pixels (`--max-megapixels`), and {MAX_SIDE:,} a side"
            raise ImageTooLarge(f"{name} may have {limits}. Shrink it, or cut it into tiles.") from error
        if score_threshold is not None:
            test = override(Config(test=predictor.test), {"test.score_threshold": score_threshold}).test
            predictor = Predictor(predictor.backend, test, warns=False)
        return self._model_thread.submit(predictor.predict, pixels, name).result()

    def _load(self) -> Model:
        stored = read_weights(self._weights, self._device)
        config = configure(stored, stored.config, self._settings)
        settings = json.dumps(inference_settings(config), sort_keys=True).encode()
        return Model(build_predictor(stored, config, self._device), f"{stored.checksum}-{zlib.crc32(settings):08x}")

    def _file_stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._weights.expanduser().stat()
        except OSError:  # a file that is gone leaves the loaded model in use
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
