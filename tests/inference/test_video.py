import csv
import os
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.inference.test_command import results
from tests.storage.full_disk import size_limit
from upsnet.errors import InputError, UpsnetError
from upsnet.io.images import read_image
from upsnet.io.video import read_video, write_video

COUNT = 30
CODECS = [("a.avi", "MJPG"), ("a.mkv", "MJPG"), ("a.mp4", "mp4v"), ("a.mpg", "mpg2"), ("a.webm", "VP90")]


def save_video(path, codec, damaged=(), count=COUNT):
    """Frame `n` has a band of grey `8 n` above its noise. The `damaged` packets are zeroed."""
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*codec), 25, (96, 64))
    if not writer.isOpened():
        pytest.skip(f"this OpenCV cannot write {codec}")
    for number, frame in enumerate(np.random.default_rng(0).integers(0, 256, (count, 64, 96, 3), np.uint8)):
        frame[:32] = 8 * number
        writer.write(frame)
    writer.release()
    capture, content = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_FORMAT, -1]), path.read_bytes()
    for number in range(count):
        packet = capture.read()[1].tobytes()
        if number in damaged:
            body = packet[-len(packet) // 2 :]  # the reader may have put a header in front
            end = content.index(body) + len(body)
            content = content[: end - len(packet)] + bytes(len(packet)) + content[end:]
    capture.release()
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(("name", "codec"), CODECS)
def test_a_sound_video_gives_every_frame_and_no_alarm(tmp_path, caplog, name, codec):
    with read_video(save_video(tmp_path / name, codec)) as video:
        assert [number for number, *_ in video.frames()] == list(range(COUNT))
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "codec", "damaged"),
    [
        *(("a.avi", "MJPG", damaged) for damaged in ([0], [5], [28], [29], [3, 10, 11, 12, 28, 29])),
        ("a.mkv", "MJPG", [7, 29]),
        ("a.mp4", "mp4v", [5, 27]),
        ("a.mp4", "mp4v", list(range(20, 30))),
        ("a.webm", "VP90", [5, 6]),
    ],
)
def test_damaged_frames_are_named_and_the_rest_keep_their_numbers(tmp_path, name, codec, damaged):
    greys = {}
    with read_video(save_video(tmp_path / name, codec, damaged)) as video, pytest.raises(InputError) as caught:
        for number, _, pixels in video.frames():
            greys[number] = pixels[:16].mean()
    assert f"skipped: {', '.join(map(str, damaged))}." in str(caught.value)
    assert list(greys) == [number for number in range(COUNT) if number not in damaged]
    if codec == "MJPG":  # in the others, later frames build on the lost one
        assert list(greys.values()) == pytest.approx([8 * number for number in greys], abs=3)


def change_box(path, name, offset, *numbers):
    """Overwrite 32-bit numbers in a box of an MP4 file."""
    content = bytearray(path.read_bytes())
    struct.pack_into(f">{len(numbers)}I", content, content.rindex(name) + 4 + offset, *numbers)
    path.write_bytes(content)


@pytest.mark.parametrize(("first", "count"), [(8, 22), (0, 10), (14, 5)])
def test_a_clip_trimmed_without_encoding_gives_its_frames_and_no_alarm(tmp_path, caplog, first, count):
    path = save_video(tmp_path / "a.mp4", "mp4v")
    change_box(path, b"elst", 8, 40 * count, 512 * first)  # in milliseconds, and in the track's own unit
    with read_video(path) as video:
        frames = list(video.frames())
    assert [time for _, time, _ in frames] == pytest.approx([n / 25 for n in range(count)]) and not caplog.text
    assert frames[0][2][:16].mean() == pytest.approx(8 * first, abs=4)


def test_an_mp4_that_is_cut_short_is_an_error(tmp_path):
    content = save_video(path := tmp_path / "a.mp4", "mp4v").read_bytes()
    data, index = content.index(b"mdat") - 4, content.rindex(b"moov") - 4
    path.write_bytes(content[:data] + content[index:] + content[data:index])  # the index first, as for streaming
    table = path.read_bytes().index(b"stco") + 12
    (offset,) = struct.unpack_from(">I", path.read_bytes(), table)
    change_box(path, b"stco", 8, offset + len(content) - index)
    with read_video(path) as video:
        assert len(list(video.frames())) == COUNT
    os.truncate(path, path.stat().st_size // 2)
    with read_video(path) as video, pytest.raises(InputError, match=r"skipped: 1\d, "):
        list(video.frames())


TIMES = [0, 0.04, 0.08, 0.4, 0.44, 1.0]


def save_uneven(path):
    """Frame `n` has the grey `40 n`, and starts at `TIMES[n]`."""
    frames = [np.full((64, 96, 3), 40 * number, np.uint8) for number in range(len(TIMES))]
    if path.suffix != ".mkv":
        first, *rest = map(Image.fromarray, frames)
        durations = [round(1000 * step) for step in np.diff([*TIMES, 1.04])]
        first.save(path, save_all=True, append_images=rest, duration=durations)
        return
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"MJPG"), 25, (96, 64))
    for frame in frames:
        writer.write(frame)
    writer.release()
    content = path.read_bytes()
    for number in reversed(range(len(TIMES))):  # a block starts with its track, its time in milliseconds and its flags
        times = number / 25, TIMES[number]
        old, new = (struct.pack(">BhB", 0x81, round(1000 * time), 0x80) + b"\xff\xd8" for time in times)
        assert content.count(old) == 1
        content = content.replace(old, new)
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["a.mkv", "a.gif", "a.webp", "a.png"])
def test_every_frame_has_its_time_and_the_overlay_keeps_it(predict, name):
    Path("p").mkdir()
    save_uneven(Path("p", name))
    assert predict("p", "--format", "csv,yolo", "--hide", "sky,car,stra\xdfe,[b]dog") == 0
    assert [image["time"] for image in results()] == TIMES
    with open("out/csv/objects.csv") as file:
        assert sorted({float(row["time"]) for row in csv.DictReader(file)}) == TIMES
    assert read_image("out/yolo/images/a_000003.jpg").mean() == pytest.approx(120, abs=4)
    with read_video(Path("out/overlays/a.mp4")) as overlay:
        shown = [(round(pixels.mean() / 40), time) for _, time, pixels in overlay.frames()]
    assert [next(time for number, time in shown if number == n) for n in range(len(TIMES))] == pytest.approx(TIMES)


def test_a_gif_of_one_frame_is_an_image(predict, photo):
    Path("p").mkdir()
    Image.fromarray(photo).save("p/a.gif")
    assert predict("p") == 0 and [image["overlay"] for image in results()] == ["a.jpg"]


@pytest.mark.parametrize("rate", [0.2, 30000 / 1001, 71.23456, 999.987])
def test_a_video_can_be_written_at_any_rate(tmp_path, rate):
    with write_video(tmp_path / "a.mp4", rate, (16, 16)) as append:
        for number in range(3):
            append(number / rate, np.zeros((16, 16, 3), np.uint8))
    with read_video(tmp_path / "a.mp4") as video:
        assert [time * rate for _, time, _ in video.frames()] == pytest.approx([0, 1, 2], abs=0.01)


@pytest.mark.parametrize("kept", [0.5, 0.93])
@pytest.mark.parametrize(("name", "codec"), [*CODECS[:2], CODECS[-1], ("a.wmv", "WMV2")])
def test_a_video_that_is_cut_short_gives_its_frames_and_then_an_error(tmp_path, name, codec, kept):
    with read_video(path := save_video(tmp_path / name, codec)) as video:
        assert len(list(video.frames())) == COUNT
    os.truncate(path, int(path.stat().st_size * kept))
    frames = []
    with read_video(path) as video, pytest.raises(InputError, match="damaged"):
        frames.extend(video.frames())
    assert 0 < len(frames) <= COUNT


@pytest.mark.parametrize("filler", [b"\0", b"\xa5"])
@pytest.mark.parametrize(("name", "codec"), [*CODECS[:2], CODECS[-1], ("a.wmv", "WMV2")])
def test_a_video_of_its_full_size_that_ends_early_is_an_error(tmp_path, name, codec, filler):
    content = (path := save_video(tmp_path / name, codec)).read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), filler))
    frames = []
    with read_video(path) as video, pytest.raises(InputError, match="damaged"):
        frames.extend(video.frames())
    assert 0 < len(frames) < COUNT


def test_predict_goes_on_past_a_damaged_frame_and_exits_with_2(predict, capfd):
    save_video(Path("a.avi"), "MJPG", [2], count=5)
    assert predict("a.avi", "--format", "yolo") == 2
    assert "a.avi: damaged, so these frames were skipped: 2." in capfd.readouterr().err
    assert [image["frame"] for image in results()] == [0, 1, 3, 4]
    assert read_image("out/yolo/images/a_000003.jpg")[:16].mean() == pytest.approx(24, abs=3)
    with read_video(Path("out/overlays/a.mp4")) as overlay:
        assert len(list(overlay.frames())) == 5  # so that it keeps time


def test_a_video_that_does_not_fit_on_the_disk_is_an_error(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (8, 64, 64, 3), np.uint8)
    with (
        pytest.raises(UpsnetError, match="disk may be full"),
        size_limit(4000),
        write_video(tmp_path / "a.mp4", 25, (64, 64)) as append,
    ):
        for number, frame in enumerate(frames):
            append(number / 25, frame)


def test_each_video_gives_an_overlay_video_and_each_frame(predict, photo):
    names = ["clip.avi", "12:30 %d {0}.AVI", os.fsdecode(b"\xff.avi")]
    for name in names:
        writer = cv2.VideoWriter("new.avi", cv2.CAP_OPENCV_MJPEG, cv2.VideoWriter.fourcc(*"MJPG"), 12, (105, 75))
        for shift in range(2):
            writer.write(np.roll(photo, 5 * shift, 1))
        writer.release()
        os.rename("new.avi", name)
    assert predict(*names) == 0
    frames = results()
    assert [(f["file_name"], f["frame"], f["width"], f["height"]) for f in frames] == [
        (name, number, 105, 75) for name in names for number in range(2)
    ]
    for frame in frames[::2]:
        os.rename(Path("out/overlays", frame["overlay"]), "overlay.mp4")
        overlay = cv2.VideoCapture("overlay.mp4")
        assert overlay.get(cv2.CAP_PROP_FPS) == 12
        assert [overlay.read()[0] for _ in range(3)] == [True, True, False]
