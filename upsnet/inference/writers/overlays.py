"""The overlays of `predict`: a JPEG file for an image, and an MP4 file for a video."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from upsnet.inference.coco_format import OVERLAY_FOLDER
from upsnet.inference.inputs import Frame
from upsnet.inference.prediction import Prediction
from upsnet.io.video import write_video
from upsnet.storage.ownership import OutputFolder
from upsnet.visualization.drawing import Style, draw, encode

PICTURE, VIDEO = f"{OVERLAY_FOLDER}/{{}}.jpg", f"{OVERLAY_FOLDER}/{{}}.mp4"  # patterns of file names


class OverlayWriter(ExitStack):
    """Draws the overlays, or with no `style` removes those of replaced results. `close` finishes the latest video."""

    def __init__(self, folder: OutputFolder, style: Style | None) -> None:
        super().__init__()
        self._folder, self._style, self._video_file = folder, style, ""
        self._append: Callable[[float, np.ndarray], None]

    def add(self, name: str, frame: Frame, found: Prediction, files: ExitStack) -> str | None:
        """Draw on `found.image`, and return the overlay's file. An image's takes its place when `files` closes."""
        is_video = frame.input.is_video
        file = (VIDEO if is_video else PICTURE).format(name)
        if self._style is None:
            self._folder.remove(file)
            return None
        segments = found.ids, found.classes, found.categories, found.scores
        picture = draw(found.image, *segments, self._style, steady=is_video, in_place=True)
        if not is_video:
            files.enter_context(self._folder.writing(file)).write_bytes(encode(picture, ".jpg"))
            return file
        if file != self._video_file:
            self.close()
            self._folder.remove(file)  # it may be a hard link of a copy
            self.callback(self._folder.seal, [file])
            self._append = self.enter_context(write_video(self._folder.claim(file), frame.rate, found.ids.shape))
            self._video_file = file
        self._append(frame.time, picture)
        return file
