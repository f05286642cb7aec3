"""Predicting on files: read each input, run the `Predictor`, and hand the prediction to the writers.

While the model runs on one image, a second thread reads the next, and a third writes the last.
"""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import zip_longest
from pathlib import Path
from threading import Event
from typing import Generic, Self, TypeVar

import numpy as np

from upsnet.console import progress
from upsnet.errors import TerminatedError, is_out_of_memory
from upsnet.inference.coco_format import PANOPTIC_JSON
from upsnet.inference.inputs import Frame, Input, Inputs
from upsnet.inference.prediction import Prediction
from upsnet.inference.predictor import Predictor
from upsnet.inference.provenance import Provenance
from upsnet.inference.writers.folder import FormatWriter, warn_of_other_models
from upsnet.inference.writers.panoptic import PanopticWriter
from upsnet.io.images import read_header, read_pixels
from upsnet.io.video import read_video
from upsnet.storage.ownership import open_output
from upsnet.visualization.drawing import Style

log = logging.getLogger(__name__)

LARGE_PIXELS = 1 << 24  # an image with more is never held beside another such

T = TypeVar("T")


def predict_files(
    predictor: Predictor,
    provenance: Provenance,
    inputs: Inputs,
    output: Path,
    *,
    formats: Sequence[str],
    tolerance: float,
    style: Style | None,
    stop: Event,
) -> int:
    """Write the results of every input that can be read, and return their number. The others join `inputs.problems`.

    `tolerance` is how many pixels simplified polygons may stray. With no `style` there are no overlays. Once `stop` is
    set, the work ends after the current image.
    """
    with open_output(output, keep=[item.path for item in inputs.media]) as folder, ExitStack() as stack:
        panoptic = PanopticWriter(folder, provenance, predictor.categories, style, inputs.skipped)
        writers = [
            stack.enter_context(FormatWriter(name, folder, provenance, predictor.categories, inputs.media, tolerance))
            for name in dict.fromkeys(formats)
        ]

        def write(frame: Frame, held: list[Prediction]) -> None:
            with _naming(frame.input):
                entry = panoptic.add(frame, held.pop())
                for writer in writers:
                    writer.add(entry)

        with panoptic, _Background[None]() as background, closing(_predictions(predictor, inputs)) as predictions:
            for frame, held in predictions:
                is_large = held[0].ids.size > LARGE_PIXELS
                background.start(partial(write, frame, held))
                if is_large:
                    background.wait()
                _check_stop(stop, output)
        if panoptic.added:
            for writer in writers:
                earlier = writer.earlier(panoptic.earlier())
                with progress(len(earlier), "Adding earlier results", visible=bool(earlier)) as bar:
                    for entry in earlier:
                        _check_stop(stop, output)
                        writer.add(entry)
                        bar.advance()
                writer.publish()
            warn_of_other_models(folder, provenance)
    return len(panoptic.added)


def _predictions(predictor: Predictor, inputs: Inputs) -> Generator[tuple[Frame, list[Prediction]], None, None]:
    """Yield the prediction of each image, and then of each video's frames.

    Each comes in a list of one, so that whoever pops it has the only reference, and can free its pixels.
    """
    images = [item for item in inputs.media if not item.is_video]
    with progress(len(images), "Segmenting", visible=bool(images)) as bar, _Background[np.ndarray | None]() as reader:
        for item, following in zip_longest(images, images[1:]):
            pixels = reader.wait()
            if following:
                reader.start(partial(_read_ahead, following.path))
            with inputs.reporting(), _naming(item):
                held = [predictor.predict(read_pixels(item.path) if pixels is None else pixels, item.path)]
                del pixels
                yield Frame(item), held
            bar.advance()
    for item in (item for item in inputs.media if item.is_video):
        with (
            inputs.reporting(),
            _naming(item),
            read_video(item.path) as video,
            progress(video.count or None, item.path.name) as bar,
        ):
            for number, picture in video.frames():
                yield Frame(item, number, video.rate), [predictor.predict(picture, item.path)]
                bar.update(number + 1)


def _read_ahead(path: Path) -> np.ndarray | None:
    """Return an image's pixels, or None if it is large or fails. It is then read in its turn, with any error."""
    try:
        header = read_header(path)
        return read_pixels(path) if header.height * header.width <= LARGE_PIXELS else None
    except Exception as error:
        log.debug("%s could not be read ahead: %s", path, error)
        return None


def _check_stop(stop: Event, output: Path) -> None:
    if stop.is_set():
        raise TerminatedError(f"Ended by SIGTERM. {output / PANOPTIC_JSON} lists the images that are done.")


@contextmanager
def _naming(item: Input) -> Iterator[None]:
    """Name the input if memory runs out in the block."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(f"It ran out on {item.path}.")
        raise


class _Background(Generic[T]):
    """A thread with no queue, so that memory is bounded and no task starts after one has failed."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "upsnet")
        self._task: Future[T] | None = None

    def start(self, task: Callable[[], T]) -> None:
        """Wait for the last task, and start this one."""
        self.wait()
        self._task = self._thread.submit(task)

    def wait(self) -> T | None:
        """Return the last task's result, once, or raise what it raised."""
        task, self._task = self._task, None
        return task.result() if task else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if failure is None:
            self.wait()
        elif self._task and (error := self._task.exception()):
            log.debug("The last task failed too: %s", error)  # the first error is the one to report
