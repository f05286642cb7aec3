"""Reading and writing video through OpenCV, a frame at a time. Frames are uint8 [H, W, 3], RGB."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from upsnet.errors import InputError, UpsnetError

log = logging.getLogger(__name__)

VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"})
DEFAULT_RATE = 25.0  # frames a second, where a file states none that is usable


@dataclass(frozen=True)
class Video:
    frames: Iterator[np.ndarray]
    count: int  # as the file states or implies it; 0 if unknown
    rate: float  # frames a second
    shape: tuple[int, int]  # height, width


@contextmanager
def read_video(path: Path) -> Iterator[Video]:
    """Open a video, whose frames are decoded as they are asked for."""
    with _plain_name(path) as name:
        capture = cv2.VideoCapture(name, cv2.CAP_FFMPEG)
        try:
            decoded, first = capture.read()
            if not decoded:
                raise InputError(f"{path}: cannot be read as a video. If it plays elsewhere, convert it to MP4.")
            count, rate = max(0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT))), capture.get(cv2.CAP_PROP_FPS)
            rate = rate if 0 < rate <= 1000 else DEFAULT_RATE
            yield Video(_frames(capture, first, count, path), count, rate, (first.shape[0], first.shape[1]))
        finally:
            capture.release()


def _frames(capture: cv2.VideoCapture, frame: np.ndarray, stated: int, path: Path) -> Iterator[np.ndarray]:
    decoded, count = True, 0
    while decoded:
        yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
        count += 1
        decoded, frame = capture.read()
    if count < 0.9 * stated:  # some containers only estimate their length
        log.warning("%s: only %d of its %d frames could be decoded. The file may be cut short.", path, count, stated)


@contextmanager
def write_video(path: Path, rate: float, shape: tuple[int, int]) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends a frame to an MP4 file."""
    height, width = (side + side % 2 for side in shape)  # the codec would crop an odd side
    count = 0
    with _plain_name(path) as name:
        writer = cv2.VideoWriter(name, cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), rate, (width, height))

        def append(frame: np.ndarray) -> None:
            nonlocal count
            count += 1
            padded = cv2.copyMakeBorder(frame, 0, shape[0] % 2, 0, shape[1] % 2, cv2.BORDER_REPLICATE)
            writer.write(cv2.cvtColor(padded, cv2.COLOR_RGB2BGR))

        try:
            if not writer.isOpened():
                raise UpsnetError(f"{path}: OpenCV cannot write an MP4 video of {width}x{height} pixels there.")
            yield append
        finally:
            writer.release()
        if _stated_frames(name) < count:  # OpenCV does not report a write that fails
            raise UpsnetError(f"{path}: the video was cut short. The disk may be full; free some space, and run again.")


def _stated_frames(name: str) -> float:
    capture = cv2.VideoCapture(name, cv2.CAP_FFMPEG)
    try:
        return capture.get(cv2.CAP_PROP_FRAME_COUNT)
    finally:
        capture.release()


@contextmanager
def _plain_name(path: Path) -> Iterator[str]:
    """Yield a link to `path`, because FFmpeg gives `:` and `%` in a name a meaning, and OpenCV takes only UTF-8."""
    with tempfile.TemporaryDirectory() as folder:
        link = os.path.join(folder, f"video{path.suffix}")
        os.symlink(path.absolute(), link)
        yield link
