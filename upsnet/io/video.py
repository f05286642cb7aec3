"""Reading videos and animations, and writing MP4, a frame at a time. Frames are uint8 [H, W, 3], RGB."""

import os
import re
import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageSequence

from upsnet.errors import InputError, UpsnetError
from upsnet.io.channels import to_rgb
from upsnet.io.images import as_pixels, open_image

VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"})
ANIMATION_SUFFIXES = frozenset({".gif", ".webp", ".png", ".avif"})  # of images that may have several frames
DEFAULT_RATE = 25.0  # frames a second, where a file states none that is usable
_TRIMMABLE = (".m4v", ".mov", ".mp4")  # these may hold packets that are not meant to be shown
_LONGEST_GAP = 100_000  # frames in a row that are damaged, or that repeat one picture
# How AVI, Matroska, ASF and MPEG files begin a sound track.
_SOUND_TRACK = re.compile(rb"(?s)strh.{4}auds|\x86[\x80-\xff]A_|@\x9ei\xf8M\[|\0\0\x01[\xbd\xc0-\xdf]")

Frames = Iterator[tuple[int, float, np.ndarray]]  # the number of each, its time in seconds, and its pixels


class Video:
    """An open video of about `count` frames. At `rate` frames a second, each can be shown at its time."""

    def __init__(self, path: Path, capture: cv2.VideoCapture) -> None:
        self._path, self._capture = path, capture
        self.count, stated = max(0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT))), capture.get(cv2.CAP_PROP_FPS)
        self._stated_rate = stated if 0 < stated <= 1000 else DEFAULT_RATE
        self._times, self._blank_tail = list[float](), 0  # of the packets, which are not decoded here
        with _opened(path, [cv2.CAP_PROP_FORMAT, -1]) as packets:
            for _, time, packet in _reads(packets, self.count):
                self._times.append(time)
                self._blank_tail = 0 if packet.any() else self._blank_tail + 1
        self.rate = _fitting_rate(self._times, self._stated_rate)

    def frames(self) -> Frames:
        """Yield each frame. Damaged ones are skipped, and named by an `InputError` after the last."""
        lost: list[int] = []
        number, unplaced, last = 0, 0, -1 / self.rate
        for failures, time, pixels in _reads(self._capture, self.count):
            # A decoder holds frames back, so a packet fails before its frame is due. The gap in time shows where.
            unplaced += failures
            missing = min(unplaced, max(0, round((time - last) * self.rate) - 1))
            lost += range(number, number + missing)
            number, unplaced = number + missing, unplaced - missing
            last = time if time > last else last + 1 / self.rate  # some containers give their last frames no time
            yield number, last, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
            number += 1
        if not number:
            raise InputError(f"{self._path}: cannot be read as a video. If it plays elsewhere, convert it to MP4.")
        is_trimmable = self._path.suffix.lower() in _TRIMMABLE
        later = sum(time > last + 0.5 / self.rate for time in self._times)
        unplaced = max(unplaced, self._blank_tail if is_trimmable else min(later, self.count - number))
        if is_cut := _is_cut_short(self._path) if is_trimmable else _lacks_its_end(self._path):
            unplaced = max(unplaced, min(self.count - number, _LONGEST_GAP))
        lost += range(number, number + unplaced)
        if lost:
            more = f" and {len(lost) - 10} more" if lost[10:] else ""
            raise InputError(
                f"{self._path}: damaged, so these frames were skipped: {', '.join(map(str, lost[:10]))}{more}. "
                "Replace it with a sound copy."
            )
        if is_cut and not is_trimmable:  # the rest may have taken the count of frames with it
            raise InputError(f"{self._path}: damaged, as it is cut short after {number} frames. Give a whole copy.")
        ends_early = not is_trimmable and max(number, last * self._stated_rate + 1) < 0.9 * self.count
        if ends_early and not _may_end_in_sound(self._path):
            raise InputError(
                f"{self._path}: damaged, as it ends after {number} of {self.count} frames. Give a whole copy."
            )


class Animation:
    """An open animated image, with the members of a `Video`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._times = list(accumulate(map(_seconds, self._pictures()), initial=0.0))
        self.count, self.rate = len(self._times) - 1, _fitting_rate(self._times, 0)

    def frames(self) -> Frames:
        for number, picture in enumerate(self._pictures()):
            yield number, self._times[number], to_rgb(as_pixels(picture))

    def _pictures(self) -> Iterator[Image.Image]:
        with open_image(self._path) as image:
            for picture in ImageSequence.Iterator(image):
                yield picture.copy()


def is_video(path: Path) -> bool:
    """Return whether a file is a video or an animated image."""
    if path.suffix.lower() in ANIMATION_SUFFIXES:
        with suppress(InputError), open_image(path) as image:  # reading it as an image will tell what is wrong
            return getattr(image, "is_animated", False)
    return path.suffix.lower() in VIDEO_SUFFIXES


@contextmanager
def read_video(path: Path) -> Iterator[Video | Animation]:
    """Open a video or an animated image, whose frames are decoded as they are asked for."""
    if path.suffix.lower() in ANIMATION_SUFFIXES:
        yield Animation(path)
    else:
        with _opened(path) as capture:
            yield Video(path, capture)


@contextmanager
def write_video(path: Path, rate: float, shape: Sequence[int]) -> Iterator[Callable[[float, np.ndarray], None]]:
    """Yield a function that adds a frame to an MP4 file at a time in seconds. The last one is repeated until then."""
    height, width = (side + side % 2 for side in shape)  # the codec would crop an odd side
    rate = round(rate, 3 if rate < 65 else 1) or DEFAULT_RATE  # and it takes no fraction with terms over 65,535
    count, skipped, shown = 0, 0, None
    with _plain_name(path) as name:
        writer = cv2.VideoWriter(name, cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), rate, (width, height))

        def append(time: float, frame: np.ndarray) -> None:
            nonlocal count, skipped, shown
            padded = cv2.copyMakeBorder(frame, 0, shape[0] % 2, 0, shape[1] % 2, cv2.BORDER_REPLICATE)
            bgr, gap = cv2.cvtColor(padded, cv2.COLOR_RGB2BGR), max(0, round(time * rate) - skipped - count)
            for _ in range(repeats := min(gap, _LONGEST_GAP)):
                writer.write(bgr if shown is None else shown)
            writer.write(shown := bgr)
            count, skipped = count + repeats + 1, skipped + gap - repeats

        try:
            if not writer.isOpened():
                raise UpsnetError(f"{path}: OpenCV cannot write an MP4 video of {width}x{height} pixels there.")
            yield append
        finally:
            writer.release()
    with _opened(path) as written:
        if written.get(cv2.CAP_PROP_FRAME_COUNT) < count:  # OpenCV does not report a write that fails
            raise UpsnetError(f"{path}: the video was cut short. The disk may be full; free some space, and run again.")


def _reads(capture: cv2.VideoCapture, count: int) -> Iterator[tuple[int, float, np.ndarray]]:
    """Yield for each frame or packet the number of reads that failed just before it, its time, and its content.

    OpenCV reports a damaged packet just as it does the end, so only a run of failures past `count` means the end.
    """
    failures = 0
    while failures < 100 + min(max(count, 0), _LONGEST_GAP):
        worked, content = capture.read()
        if worked:
            yield failures, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, content
            count -= failures + 1
        failures = 0 if worked else failures + 1


def _is_cut_short(path: Path) -> bool:
    """Return whether an MP4 file ends inside its media data. Its count of frames cannot tell that from trimming."""
    start, end = 0, path.stat().st_size
    with path.open("rb") as file:
        while start + 16 <= end:
            file.seek(start)
            size, kind, long_size = struct.unpack(">I4sQ", file.read(16))
            size = long_size if size == 1 else size
            if size < 8 or start + size > end:
                return size >= 8 and kind == b"mdat"
            start += size
    return False


def _lacks_its_end(path: Path) -> bool:
    """Return whether an AVI, Matroska or ASF file is shorter than its header states."""
    stated, end = 0, path.stat().st_size
    with path.open("rb") as file:
        start = file.read(4096)
        if start.startswith(b"RIFF"):  # a long AVI file is a series of these
            while file.seek(stated) < end and len(head := file.read(8)) == 8 and head.startswith(b"RIFF"):
                size = int.from_bytes(head[4:], "little")
                stated = end if size == 2**32 - 1 else stated + 8 + size  # a stream's size is unknown: all ones
        elif segment := re.match(rb"(?s)\x1aE\xdf\xa3.*?\x18S\x80g([^\0])", start):  # Matroska and WebM
            width = 9 - segment[1][0].bit_length()
            size = int.from_bytes(start[segment.start(1) :][:width]) % 128**width
            stated = 0 if size == 128**width - 1 else segment.start(1) + width + size
        elif properties := re.match(rb"(?s)0&\xb2u.*?\xa1\xdc\xab\x8c.{36}(.{8})", start):  # ASF
            stated = int.from_bytes(properties[1], "little")
    return stated > end


def _may_end_in_sound(path: Path) -> bool:
    """Return whether a file's stated length may be that of a sound track. An unfinished download ends in zeros."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(1 << 16)
        file.seek(size - min(size // 20, 1 << 16))
        return any(file.read()) and bool(_SOUND_TRACK.search(start))


def _fitting_rate(times: Sequence[float], stated: float) -> float:
    """Return the stated rate, or where the frames' times vary, one that is quick enough for nearly all of them."""
    steps = np.diff(np.unique(times))
    if not len(steps):
        return stated
    short = float(np.quantile(steps, 0.05, method="lower"))
    return stated if 0.75 < stated * short < 1.33 else min(1 / short, 240)


def _seconds(picture: Image.Image) -> float:
    return (picture.info.get("duration") or 100) / 1000  # as browsers show a frame that states none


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
    if re.fullmatch(
        r"([A-Z]:)?[^:%\ud800-\udfff]*", name := str(path.absolute())
    ):  # on Windows, links need a privilege
        yield name
        return
    with tempfile.TemporaryDirectory() as folder:
        link = os.path.join(folder, f"video{path.suffix}")
        os.symlink(path.absolute(), link)
        yield link
