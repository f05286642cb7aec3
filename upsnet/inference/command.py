"""`upsnet predict`."""

import itertools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import Image

from upsnet.console import progress
from upsnet.data.images import encode_ids
from upsnet.errors import InputError
from upsnet.inference.coco_format import PANOPTIC_FOLDER, PANOPTIC_JSON, Record, panoptic_json
from upsnet.inference.drawing import draw
from upsnet.inference.inputs import Input, find_inputs
from upsnet.inference.prediction import Prediction, Segment
from upsnet.inference.predictor import Device, Predictor, load
from upsnet.inference.video import read_video, write_video
from upsnet.storage.ownership import OutputFolder, open_output

log = logging.getLogger(__name__)

OVERLAY_FOLDER = "overlays"


def predict(
    weights: Path, paths: Sequence[Path], output: Path, overrides: Sequence[str] = (), device: Device = None
) -> None:
    """Segment every input that can be read. If any cannot, raise `InputError` once the rest are written."""
    inputs, problems = find_inputs(paths, output)
    if not inputs:
        raise InputError("\n".join(problems))
    predictor = load(weights, device, overrides)
    for problem in problems:
        log.warning("%s", problem)

    failure = None
    with open_output(output, keep=[item.path for item in inputs]) as folder:
        folder.check([PANOPTIC_JSON], subfolders=[PANOPTIC_FOLDER, OVERLAY_FOLDER])
        with panoptic_json(folder.claim(PANOPTIC_JSON), predictor.model.categories) as add:
            job = _Job(predictor, folder, add)
            try:
                problems += job.run(inputs)
            except (Exception, KeyboardInterrupt) as error:  # raised below, once the JSON file lists what is done
                failure = error
    if failure:
        raise failure
    log.info("The results are in %s (images and frames: %d)", output, job.count)
    if problems:
        more = f" (and {len(problems) - 1} more, listed above)" if problems[1:] else ""
        raise InputError(f"Not every input could be read: {problems[0]}{more}")


class _Job:
    def __init__(
        self, predictor: Predictor, folder: OutputFolder, add: Callable[[Record, str, list[Segment]], None]
    ) -> None:
        self._predictor, self._folder, self._add = predictor, folder, add
        self._taken: set[str] = set()
        self.count = 0

    def run(self, inputs: list[Input]) -> list[str]:
        """Returns a message for each input that could not be read."""
        problems = []
        images = [item for item in inputs if not item.is_video]

        def attempt(segment: Callable[[Input], None], item: Input) -> None:
            try:
                segment(item)
            except InputError as error:
                log.warning("%s", error)
                problems.append(str(error))

        with progress(len(images), "Segmenting", visible=bool(images)) as bar:
            for item in images:
                attempt(self._image, item)
                bar.advance()
        for item in inputs:
            if item.is_video:
                attempt(self._video, item)
        return problems

    def _image(self, item: Input) -> None:
        prediction = self._predictor(item.path)
        png, overlay = self._claim(item.stem, (PANOPTIC_FOLDER, ".png"), (OVERLAY_FOLDER, ".jpg"))
        Image.fromarray(prediction.draw()).save(overlay, quality=92, subsampling=0)
        self._record(prediction, png, {"file_name": str(item.path), "overlay": overlay.name})

    def _video(self, item: Input) -> None:
        with read_video(item.path) as video:
            (overlay,) = self._claim(item.stem, (OVERLAY_FOLDER, ".mp4"))
            with (
                write_video(overlay, video.rate, video.shape) as append,
                progress(video.count or None, item.path.name) as bar,
            ):
                for number, frame in enumerate(video.frames):
                    found = self._predictor(frame)
                    append(draw(frame, found.ids, found.classes, found.categories, found.scores, steady=True))
                    (png,) = self._claim(f"{overlay.stem}_{number:06d}", (PANOPTIC_FOLDER, ".png"))
                    self._record(found, png, {"file_name": str(item.path), "frame": number, "overlay": overlay.name})
                    bar.advance()

    def _record(self, prediction: Prediction, png: Path, source: Record) -> None:
        png.write_bytes(encode_ids(prediction.ids))
        self.count += 1
        height, width = prediction.ids.shape
        self._add({"id": self.count, **source, "height": height, "width": width}, png.name, prediction.segments)

    def _claim(self, stem: str, *places: tuple[str, str]) -> list[Path]:
        """A path in each (folder, suffix), all with one stem, that neither another input nor the user has taken."""
        for number in itertools.count(1):
            names = [f"{folder}/{stem}{f'-{number}' if number > 1 else ''}{suffix}" for folder, suffix in places]
            # Names that differ only in case are one file on some file systems.
            if all(name.casefold() not in self._taken and self._folder.is_free(name) for name in names):
                break
        self._taken.update(name.casefold() for name in names)
        return [self._folder.claim(name) for name in names]
