import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import upsnet
from tests.evaluation.helpers import read_json, read_png
from upsnet.cli import main
from upsnet.inference.predictor import Predictor


@pytest.fixture
def predict(weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words, output="out": main(["predict", "--weights", str(weights), "--output", output, *words])


def save(photo, *names):
    """Each with a width of its own, by which its results can be told."""
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo[:, : 100 - number]).save(name)


def results(folder="out"):
    """The entries of `images`, once the files have been checked against them."""
    listing = read_json(Path(folder, "panoptic.json"))
    for image, annotation in zip(listing["images"], listing["annotations"], strict=True):
        ids = read_png(Path(folder, "panoptic", annotation["file_name"]))
        assert (annotation["image_id"], ids.shape) == (image["id"], (image["height"], image["width"]))
        assert {s["id"]: s["area"] for s in annotation["segments_info"]} == {
            n: (ids == n).sum() for n in set(ids.flat) - {0}
        }
        if "frame" not in image:
            with Image.open(Path(folder, "overlays", image["overlay"])) as overlay:
                assert overlay.size == ids.shape[::-1]
    return listing["images"]


def names(images):
    return [image["file_name"] for image in images]


def test_the_files_hold_what_the_python_call_gives(predict, weights, photo):
    save(photo, "a.png")
    assert predict("test.size=48", "a.png") == 0
    expected = upsnet.load(weights, overrides=["test.size=48"])("a.png")
    assert np.array_equal(read_png("out/panoptic/a.png"), expected.ids)
    (annotation,) = read_json(Path("out/panoptic.json"))["annotations"]
    for written, segment in zip(annotation["segments_info"], expected.segments, strict=True):
        x, y, width, height = written["bbox"]
        assert (written["category_id"], (x, y, x + width, y + height)) == (segment.category_id, segment.box)
        assert written["score"] == pytest.approx(segment.score, abs=1e-4)
    assert np.abs(np.array(Image.open("out/overlays/a.jpg"), int) - expected.draw()).mean() < 8


def test_inputs_with_one_name_each_keep_their_results(predict, photo):
    files = ["p/X.PNG", "p/x-2.jpg", "p/x.jpg", "p/x.png", "p/sub/x.jpg", "q/x.jpg"]
    save(photo, *files, "p/.hidden/x.jpg")
    Path("p/notes.txt").touch()
    Path("p/sub/loop").symlink_to("..")
    assert predict("p", "q/x.jpg", "p/x.jpg") == 0
    assert names(results()) == files
    assert len({name.lower() for name in os.listdir("out/panoptic")}) == len(files)


def test_odd_file_names_work(predict, photo):
    files = ["p/" + name for name in ("%d [b] \xe9.jpg", "l" * 251 + ".jpg", "size=3.jpg", os.fsdecode(b"\xff.jpg"))]
    save(photo, *files)
    assert predict("p") == 0
    assert names(results()) == files


def test_unreadable_inputs_are_reported_and_the_rest_go_on(predict, photo, capfd):
    save(photo, "p/a.jpg", "p/cut.jpg", "p/z.jpg")
    Path("p/cut.jpg").write_bytes(Path("p/cut.jpg").read_bytes()[:900])
    Path("p/empty.png").touch()
    Path("p/text.mp4").write_text("no video")
    Path("p/link.jpg").symlink_to("gone.jpg")
    assert predict("missing.jpg", "p") == 2
    assert names(results()) == ["p/a.jpg", "p/z.jpg"]
    assert sorted(os.listdir("out/overlays")) == ["a.jpg", "z.jpg"]
    message = capfd.readouterr().err
    assert all(name in message for name in ("missing.jpg", "cut.jpg", "empty.png", "text.mp4", "link.jpg"))
    assert "Traceback" not in message


def test_with_nothing_to_read_nothing_is_written(predict, capsys):
    Path("empty").mkdir()
    assert predict("empty") == 2
    assert "no image or video" in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize("output", ["p", "p/out", "."])
def test_inputs_are_not_overwritten_nor_results_read_again(predict, photo, output):
    files = ["p/a.jpg", "p/overlays/a.jpg", "p/panoptic/a.png"]
    save(photo, *files)
    before = [Path(name).read_bytes() for name in files]
    listings = []
    for _ in range(2):
        assert predict("p", output=output) == 0
        assert names(results(output)) == files
        listings.append(sorted(Path().rglob("*")))
    assert listings[0] == listings[1]
    assert [Path(name).read_bytes() for name in files] == before


def test_an_earlier_result_given_as_input_is_kept(predict, photo):
    save(photo, "a.jpg")
    assert predict("a.jpg") == 0
    before = Path("out/overlays/a.jpg").read_bytes()
    assert predict("out/overlays/a.jpg") == 0
    assert Path("out/overlays/a.jpg").read_bytes() == before


@pytest.mark.parametrize("name", ["out", "out/panoptic.json", "out/overlays"])
def test_a_file_of_the_users_in_the_way_is_refused(predict, photo, capsys, name):
    save(photo, "a.jpg")
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("mine")
    assert predict("a.jpg") == 2
    assert f"error: {name}: " in capsys.readouterr().err
    assert Path(name).read_text() == "mine"


@pytest.mark.parametrize(("error", "code"), [(KeyboardInterrupt, 130), (MemoryError, 1)])
def test_a_run_that_ends_early_lists_what_it_finished(predict, photo, monkeypatch, error, code):
    def segment(self, rgb, detections=False, real=Predictor.segment):
        if rgb.shape[1] < 100:
            raise error
        return real(self, rgb, detections)

    save(photo, "a.jpg", "b.jpg")
    monkeypatch.setattr(Predictor, "segment", segment)
    assert predict("a.jpg", "b.jpg") == code
    assert names(results()) == ["a.jpg"]


@pytest.mark.parametrize("name", ["clip.avi", "12:30 %d.AVI", os.fsdecode(b"\xff.avi")])
def test_a_video_gives_an_overlay_video_and_each_frame(predict, photo, name):
    writer = cv2.VideoWriter("clip.avi", cv2.CAP_OPENCV_MJPEG, cv2.VideoWriter.fourcc(*"MJPG"), 12, (105, 75))
    for shift in range(4):
        writer.write(np.roll(photo, 5 * shift, 1))
    writer.release()
    os.rename("clip.avi", name)
    assert predict(name) == 0
    frames = results()
    assert [(frame["frame"], frame["width"], frame["height"]) for frame in frames] == [(n, 105, 75) for n in range(4)]
    os.rename(Path("out/overlays", frames[0]["overlay"]), "overlay.mp4")
    overlay = cv2.VideoCapture("overlay.mp4")
    assert overlay.get(cv2.CAP_PROP_FPS) == 12
    assert [overlay.read()[0] for _ in range(5)] == [True] * 4 + [False]
