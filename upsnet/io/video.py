"""Reading and writing video through OpenCV, a frame at a time. Frames are uint8 [H, W, 3], RGB."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from upsnet.errors import InputError, UpsnetError

log = logging.getLogger(__name__)

VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"})
DEFAULT_RATE = 25.0  # frames a second, where a file states none that is usable
_TRIMMABLE = (".m4v", ".mov", ".mp4")  # these may hold packets that are not meant to be shown
_LONGEST_DAMAGE = 100_000  # packets in a row


class Video:
    """An open video. `count` is its number of frames as the file states or implies it, or 0. `rate` is per second."""

    def __init__(self, path: Path, capture: cv2.VideoCapture) -> None:
        self._path, self._capture = path, capture
        self.count, rate = max(0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT))), capture.get(cv2.CAP_PROP_FPS)
        self.rate = rate if 0 < rate <= 1000 else DEFAULT_RATE

    def frames(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each frame with its number. Damaged ones are skipped, and named by an `InputError` after the last."""
        lost: list[int] = []
        number, unplaced, last = 0, 0, -1.0
        for failures, position, pixels in self._decoded():
            # A decoder holds frames back, so a packet fails before its frame is due. The gap in time shows where.
            unplaced += failures
            missing = min(unplaced, max(0, round(position - last) - 1))
            lost += range(number, number + missing)
            number, unplaced, last = number + missing, unplaced - missing, max(last, position)
            yield number, pixels
            number += 1
        if not number:
            raise InputError(f"{self._path}: cannot be read as a video. If it plays elsewhere, convert it to MP4.")
        if number < self.count and self._path.suffix.lower() not in _TRIMMABLE:
            unplaced = max(unplaced, round(self._last_packet() - last))
        lost += range(number, number + unplaced)
        if lost:
            more = f" and {len(lost) - 10} more" if lost[10:] else ""
            raise InputError(
                f"{self._path}: damaged, so these frames were skipped: {', '.join(map(str, lost[:10]))}{more}. "
                "Replace it with a sound copy."
            )
        if max(number, last + 1) < 0.9 * self.count:  # no error, as some containers only estimate their length
            log.warning("%s: it ends after %d of %d frames, and may be cut short.", self._path, number, self.count)

    def _decoded(self) -> Iterator[tuple[int, float, np.ndarray]]:
        """Yield for each frame the number of packets that failed before it, its time in frames, and its pixels.

        OpenCV reports a damaged packet just as it does the end, so only a run of failures can mean the end.
        """
        failures, left = 0, self.count
        while failures < 100 + min(max(left, 0), _LONGEST_DAMAGE):
            decoded, frame = self._capture.read()
            if decoded:
                yield failures, self._position(self._capture), cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
                left -= failures + 1
            failures = 0 if decoded else failures + 1

    def _last_packet(self) -> float:
        """Return the time, in frames, of the latest packet. Nothing is decoded."""
        latest = 0.0
        with _opened(self._path, [cv2.CAP_PROP_FORMAT, -1]) as packets:
            while packets.grab():
                latest = max(latest, self._position(packets))
        return latest

    def _position(self, capture: cv2.VideoCapture) -> float:
        return capture.get(cv2.CAP_PROP_POS_MSEC) * self.rate / 1000


@contextmanager
def read_video(path: Path) -> Iterator[Video]:
    """Open a video, whose frames are decoded as they are asked for."""
    with _opened(path) as capture:
        yield Video(path, capture)


@contextmanager
def write_video(path: Path, rate: float, shape: Sequence[int]) -> Iterator[Callable[[int, np.ndarray], None]]:
    """Yield a function that adds a numbered frame to an MP4 file. It also stands in for any that were left out."""
    height, width = (side + side % 2 for side in shape)  # the codec would crop an odd side
    count = 0
    with _plain_name(path) as name:
        writer = cv2.VideoWriter(name, cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), rate, (width, height))

        def append(number: int, frame: np.ndarray) -> None:
            nonlocal count
            padded = cv2.copyMakeBorder(frame, 0, shape[0] % 2, 0, shape[1] % 2, cv2.BORDER_REPLICATE)
            while count <= number:
                writer.write(cv2.cvtColor(padded, cv2.COLOR_RGB2BGR))
                count += 1

        try:
            if not writer.isOpened():
                raise UpsnetError(f"{path}: OpenCV cannot write an MP4 video of {width}x{height} pixels there.")
            yield append
        finally:
            writer.release()
    with read_video(path) as written:
        if written.count < count:  # OpenCV does not report a write that fails
            raise UpsnetError(f"{path}: the video was cut short. The disk may be full; free some space, and run again.")


@contextmanager
def _opened(path: Path, parameters: Sequence[int] = ()) -> Iterator[cv2.VideoCapture]:
    with _plain_name(path) as name:
        capture = cv2.VideoCapture(name, cv2.CAP_FFMPEG, list(parameters))
        try:
            yield capture
        finally:
            capture.release()


@contextmanager
def _plain_name(path: Path) -> Iterator[str]:
    """Yield a link to `path`, because FFmpeg gives `:` and `%` in a name a meaning, and OpenCV takes only UTF-8."""
    with tempfile.TemporaryDirectory() as folder:
        link = os.path.join(folder, f"video{path.suffix}")
        os.symlink(path.absolute(), link)
        yield link
