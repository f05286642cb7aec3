import os
from pathlib import Path

import cv2
import numpy as np
import pytest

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
        assert [number for number, _ in video.frames()] == list(range(COUNT))
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "codec", "damaged"),
    [
        *(("a.avi", "MJPG", damaged) for damaged in ([0], [5], [28], [29], [3, 10, 11, 12, 28, 29])),
        ("a.mkv", "MJPG", [7, 29]),
        ("a.mp4", "mp4v", [5, 27]),
        ("a.webm", "VP90", [5, 6]),
    ],
)
def test_damaged_frames_are_named_and_the_rest_keep_their_numbers(tmp_path, name, codec, damaged):
    greys = {}
    with read_video(save_video(tmp_path / name, codec, damaged)) as video, pytest.raises(InputError) as caught:
        for number, pixels in video.frames():
            greys[number] = pixels[:16].mean()
    assert f"skipped: {', '.join(map(str, damaged))}." in str(caught.value)
    assert list(greys) == [number for number in range(COUNT) if number not in damaged]
    if codec == "MJPG":  # in the others, later frames build on the lost one
        assert list(greys.values()) == pytest.approx([8 * number for number in greys], abs=3)


def test_a_video_that_is_cut_short_is_pointed_out(tmp_path, caplog):
    path = save_video(tmp_path / "a.mkv", "MJPG")
    os.truncate(path, path.stat().st_size // 2)
    with read_video(path) as video:
        assert 10 < len(list(video.frames())) < 20
    assert f"of {COUNT} frames, and may be cut short" in caplog.text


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
            append(number, frame)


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
