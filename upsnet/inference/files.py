"""Predicting on files: read each input, run the `Predictor`, and hand the prediction to the writers.

While the model runs on one image, a second thread reads the next, and a third writes the last.
"""

import logging
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import zip_longest
from pathlib import Path
from threading import Event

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
from upsnet.inference.writers.results import Results
from upsnet.io.images import read_header, read_pixels
from upsnet.io.pixel_size import PixelSize, read_pixel_size
from upsnet.io.video import read_video
from upsnet.storage.ownership import open_output
from upsnet.visualization.drawing import Style

log = logging.getLogger(__name__)

_FRAMES_A_SCALE = 100  # probing every frame would be slow and flicker, and the first alone may be blank
LARGE_PIXELS = 1 << 24  # an image with more is never held beside another such


def predict_files(
    predictor: Predictor,
    provenance: Provenance,
    inputs: Inputs,
    output: Path,
    *,
    formats: Sequence[str],
    tolerance: float,
    style: Style | None,
    pixel_size: PixelSize | None,
    stop: Event,
) -> int:
    """Write the results of every input that can be read, and return their number. The others join `inputs.problems`.

    `tolerance` is how many pixels simplified polygons may stray. With no `style` there are no overlays. Once `stop` is
    set, the work ends after the current image.
    """

    def check_stop() -> None:
        if stop.is_set():
            raise TerminatedError(f"Ended by SIGTERM. {output / PANOPTIC_JSON} lists the images that are done.")

    results = Results(output, predictor.categories, provenance, tolerance, check_stop, inputs.report)
    with open_output(output, keep=[item.path for item in inputs.media]) as folder, ExitStack() as stack:
        panoptic = PanopticWriter(folder, provenance, predictor.categories, style, inputs.skipped)
        writers = [stack.enter_context(FormatWriter(name, folder, results, inputs.media)) for name in formats]

        def write(frame: Frame, held: list[Prediction]) -> None:
            with _naming(frame.input):
                size = pixel_size or read_pixel_size(frame.input.path, warns="csv" in formats)
                result = results.result(panoptic.add(frame, held.pop(), size))
                for writer in writers:
                    writer.add(result)

        with panoptic, ThreadPoolExecutor(1) as thread, closing(_predictions(predictor, inputs)) as predictions:
            writing = thread.submit(lambda: None)
            for frame, held in predictions:
                is_large = held[0].ids.size > LARGE_PIXELS
                writing.result()  # so that no predictions queue up, and none is written after a failure
                writing = thread.submit(write, frame, held)
                if is_large or stop.is_set():
                    writing.result()
                    check_stop()
            writing.result()
        if panoptic.added:
            for writer in writers:
                writer.publish(panoptic.earlier())
            warn_of_other_models(folder, provenance)
    return len(panoptic.added)


def _predictions(predictor: Predictor, inputs: Inputs) -> Generator[tuple[Frame, list[Prediction]], None, None]:
    """Yield the prediction of each image, and then of each video's frames.

    Each comes in a list of one, so that whoever pops it has the only reference, and can free its pixels.
    """
    images = [item for item in inputs.media if not item.is_video]
    with progress(len(images), "Segmenting", visible=bool(images)) as bar, ThreadPoolExecutor(1) as thread:
        reading = None
        for item, following in zip_longest(images, images[1:]):
            pixels = reading.result() if reading else None
            reading = thread.submit(_read_ahead, following.path) if following else None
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
            for count, (number, time, picture) in enumerate(video.frames()):
                if count % _FRAMES_A_SCALE == 0:
                    fitted = predictor.fitted_to(picture, item.path)
                yield Frame(item, number, time, video.rate), [fitted.predict(picture, item.path)]
                bar.update(number + 1)


def _read_ahead(path: Path) -> np.ndarray | None:
    """Return an image's pixels, or None if it is large or fails. It is then read in its turn, with any error."""
    try:
        header = read_header(path)
        return read_pixels(path) if header.height * header.width <= LARGE_PIXELS else None
    except Exception as error:
        log.debug("%s could not be read ahead: %s", path, error)
        return None


@contextmanager
def _naming(item: Input) -> Iterator[None]:
    """Name the input if memory runs out in the block."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(f"It ran out on {item.path}.")
        raise
