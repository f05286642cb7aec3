import os
import shutil
import signal
import threading
import weakref
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import upsnet
from tests.evaluation.helpers import read_json, read_png
from tests.storage.full_disk import size_limit
from upsnet.inference import files as pipeline
from upsnet.inference.predictor import Predictor
from upsnet.inference.writers import panoptic
from upsnet.io.video import write_video
from upsnet.storage.integrity import tensor_checksum
from upsnet.weights.model_file import read_model, save_model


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


def earlier(folder="out"):
    return [names(group["images"]) for group in read_json(Path(folder, "panoptic.json"))["earlier"]]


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


def before_image(monkeypatch, number, action):
    """Do something as the model gets its `number`th image from now."""
    real, calls = Predictor.predict, []

    def call(self, pixels, name):
        calls.append(name)
        if len(calls) == number:
            action()
        return real(self, pixels, name)

    monkeypatch.setattr(Predictor, "predict", call)


def only_message(capsys):
    """The one line beside the progress, and the warning that the untrained model fills all its slots."""
    lines = capsys.readouterr().err.splitlines()
    (line,) = [
        line for line in lines if not line.startswith("Segmenting") and "`test.max_instances` allows" not in line
    ]
    return line


def snapshot(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    ("ending", "code", "done", "words"),
    [
        (lambda: signal.default_int_handler(signal.SIGINT, None), 130, "a", "Interrupted"),
        (lambda: signal.raise_signal(signal.SIGTERM), 143, "ab", "Ended by SIGTERM"),
        (lambda: np.empty(1 << 60, np.uint8), 1, "a", "Out of memory. It ran out on b.jpg. Lower `test.size`"),
        (lambda: torch.empty(1 << 58), 1, "a", "Out of memory. It ran out on b.jpg."),
        (lambda: cv2.resize(np.ones((2, 2)), (1 << 29, 1 << 29)), 1, "a", "Out of memory. It ran out on b.jpg."),
    ],
)
def test_a_command_that_ends_early_lists_what_is_done(predict, photo, monkeypatch, capsys, ending, code, done, words):
    save(photo, "a.jpg", "b.jpg", "c.jpg", "old.jpg")
    assert predict("old.jpg", "--format", "coco") == 0
    capsys.readouterr()
    handler, threads, exported = signal.getsignal(signal.SIGTERM), threading.enumerate(), snapshot("out/coco")
    before_image(monkeypatch, 2, ending)
    assert predict("a.jpg", "b.jpg", "c.jpg", "--format", "coco") == code
    assert snapshot("out/coco") == exported and threading.enumerate() == threads and not list(Path("out").glob(".*/"))
    assert names(results()) == [f"{name}.jpg" for name in (*done, "old")]
    line = only_message(capsys)
    assert words in line and signal.getsignal(signal.SIGTERM) == handler


def test_unreadable_inputs_alone_change_nothing(predict, photo):
    save(photo, "a.jpg")
    assert predict("a.jpg", "--format", "coco") == 0
    before = snapshot()
    Path("a.jpg").write_text("damaged")
    assert predict("a.jpg", "--format", "coco", "test.size=48") == 2
    assert snapshot() == before


@pytest.mark.parametrize("room", [100, 3000])
def test_a_full_disk_gives_one_message_and_costs_no_result(predict, photo, capsys, room):
    save(photo, "a.jpg")
    assert predict("a.jpg") == 0
    before = snapshot()
    capsys.readouterr()
    with size_limit(room):
        code = predict("a.jpg")
    line = only_message(capsys)
    assert code == 1 and "The disk is full" in line
    assert snapshot() == before and not list(Path("out").rglob("*.partial"))
    assert predict("a.jpg") == 0 and names(results()) == ["a.jpg"]


def test_results_name_their_origin_and_those_of_other_settings_are_listed_apart(predict, weights, photo, capsys):
    save(photo, "a.jpg", "b.jpg", "c.jpg")
    assert predict("a.jpg", "b.jpg", "test.size=48") == 0
    assert "earlier results" not in capsys.readouterr().err
    assert predict("b.jpg", "c.jpg", "test.size=32") == 0
    assert "1 earlier results" in capsys.readouterr().err
    listing = read_json(Path("out/panoptic.json"))
    assert listing["info"]["weights"] == {"file": str(weights), "checksum": tensor_checksum(read_model(weights).state)}
    groups = [
        (group["info"]["settings"]["test.size"], names(group["images"])) for group in [listing, *listing["earlier"]]
    ]
    assert groups == [(32, ["b.jpg", "c.jpg"]), (48, ["a.jpg"])]
    assert predict("c.jpg", "test.size=48") == 0
    assert names(results()) == ["c.jpg"] and earlier() == [["b.jpg"], ["a.jpg"]]


def test_other_weights_at_the_same_path_are_another_model(predict, weights, photo, capsys):
    save(photo, "a.jpg", "b.jpg")
    shutil.copy(weights, "w")
    assert predict("a.jpg") == 0
    assert predict("b.jpg", "--weights", "w") == 0
    assert "earlier results" not in capsys.readouterr().err
    stored = read_model("w")
    save_model(Path("w"), {name: 1.01 * t for name, t in stored.state.items()}, stored.config, stored.categories)
    assert predict("b.jpg", "--weights", "w") == 0
    assert "1 earlier results" in capsys.readouterr().err
    assert names(results()) == ["b.jpg"] and earlier() == [["a.jpg"]]


def test_a_kill_never_leaves_new_id_maps_listed_as_another_models(predict, photo, monkeypatch):
    save(photo, "a.jpg", "b.jpg", "c.jpg")
    assert predict("a.jpg", "b.jpg", "test.size=96") == 0
    monkeypatch.setattr(pipeline, "LARGE_PIXELS", 0)  # so that the first image is written before the second begins
    before_image(monkeypatch, 2, lambda: shutil.copytree("out", "killed"))
    assert predict("a.jpg", "b.jpg", "test.size=32", "--format", "yolo") == 0
    assert results("killed") == [] and list(Path("killed").glob(".*/")) and not Path("killed/yolo").exists()
    assert predict("c.jpg", "test.size=96", output="killed") == 0
    assert names(results("killed")) == ["c.jpg"] and earlier("killed") == [["a.jpg"], ["b.jpg"]]
    assert not list(Path("killed").glob(".*/"))


@pytest.mark.parametrize("name", ["panoptic/a.png", "overlays/a.jpg", "panoptic.json"])
def test_a_corrected_result_is_never_replaced(predict, photo, capsys, name):
    save(photo, "a.jpg")
    assert predict("a.jpg") == 0
    with Path("out", name).open("ab") as file:
        file.write(b" ")
    corrected, id_map = Path("out", name).read_bytes(), Path("out/panoptic/a.png").read_bytes()
    for size in (32, 48):
        assert predict("a.jpg", f"test.size={size}") == 0
        assert corrected in snapshot().values() and Path("out/panoptic/a.png").read_bytes() == id_map
        assert [image["overlay"] for image in results()] == ["a-2.jpg"]
    assert f"{name} has changed" in capsys.readouterr().err


def test_every_file_of_a_folder_is_read_or_named(predict, photo, capsys):
    save(photo, "p/a.jpg", "p/f.avif")
    others = ["p/b.HEIC", "p/c", "p/d\x1b[2J.jxl", *(f"p/e{number:02d}.txt" for number in range(12))]
    for name in others:
        Path(name).touch()
    assert predict("p") == 0
    shown = capsys.readouterr().err
    assert all(words in shown for words in ("p/b.HEIC", "p/c:", "p/d\\x1b[2J.jxl", "p/e09.txt and 2 more"))
    assert read_json(Path("out/panoptic.json"))["skipped"] == others
    assert names(results()) == ["p/a.jpg", "p/f.avif"]


def test_the_options_of_overlays_are_those_of_draw(predict, weights, photo, capsys):
    save(photo, "a.png")
    found = upsnet.load(weights)("a.png")
    name = max(found.segments, key=lambda segment: segment.area).name
    seen = set()
    for words, options in [
        ([], {}),
        (["--opacity", "0.9", "--no-labels"], {"opacity": 0.9, "labels": False}),
        (["--outlines-only", "--legend"], {"outlines_only": True, "legend": True}),
        (["--hide", name], {"hide": [name]}),
    ]:
        assert predict("a.png", *words) == 0
        seen.add(content := Path("out/overlays/a.jpg").read_bytes())
        assert content == found.save("expected.jpg", **options).read_bytes()
    assert len(seen) == 4
    for words, message in [(["--hide", "cra"], "Did you mean 'car'"), (["--opacity", "45"], "from 0 to 1")]:
        assert predict("a.png", *words, output="other") == 2 and message in capsys.readouterr().err
    assert not Path("other").exists()


def test_without_overlays_no_old_one_stays_beside_a_new_result(predict, photo):
    save(photo, "a.jpg", "b.jpg")
    with write_video(Path("c.mp4"), 25, photo.shape[:2]) as append:
        append(0, photo)
    assert predict("a.jpg", "b.jpg", "c.mp4") == 0
    before = {path: content for path, content in snapshot().items() if path.suffix == ".png"}
    assert predict("a.jpg", "c.mp4", "--no-overlays") == 0
    assert os.listdir("out/overlays") == ["b.jpg"] and before.items() <= snapshot().items()
    assert not any("overlay" in image for image in read_json(Path("out/panoptic.json"))["images"])


def test_the_model_runs_while_the_next_image_is_read_and_the_last_is_written(predict, photo, monkeypatch):
    save(photo, "a.jpg", "b.jpg", "c.jpg")
    all_three, read, encode, threads = (
        threading.Barrier(3, timeout=60),
        pipeline.read_pixels,
        panoptic.encode_ids,
        threading.enumerate(),
    )

    def meet(wanted):
        return wanted and all_three.wait() is None

    monkeypatch.setattr(pipeline, "read_pixels", lambda path: meet(path.name == "c.jpg") or read(path))
    monkeypatch.setattr(panoptic, "encode_ids", lambda ids: meet(ids.shape[1] == 100) or encode(ids))
    before_image(monkeypatch, 2, all_three.wait)
    assert predict("a.jpg", "b.jpg", "c.jpg") == 0 and len(results()) == 3
    assert threading.enumerate() == threads


@pytest.mark.parametrize(("limit", "most"), [(0, 1), (1 << 24, 3)])
def test_few_images_are_held_at_once_and_a_large_one_alone(predict, photo, monkeypatch, limit, most):
    save(photo, *(f"p/{number}.jpg" for number in range(8)))
    read, images, held = pipeline.read_pixels, [], []

    def counting(path):
        images.append(weakref.ref(pixels := read(path)))
        held.append(sum(image() is not None for image in images))
        return pixels

    monkeypatch.setattr(pipeline, "LARGE_PIXELS", limit)
    monkeypatch.setattr(pipeline, "read_pixels", counting)
    assert predict("p") == 0 and len(held) == 8 and max(held) <= most


@pytest.mark.parametrize(("module", "failing"), [(pipeline, "read_pixels"), (panoptic, "encode_ids")])
def test_a_failure_in_another_thread_gives_one_message_that_names_its_image(
    predict, photo, monkeypatch, capsys, module, failing
):
    save(photo, "a.jpg", "b.jpg", "c.jpg", "d.jpg")
    real = getattr(module, failing)

    def fail(given):
        if given.name == "b.jpg" if isinstance(given, Path) else given.shape[1] == 99:
            raise MemoryError
        return real(given)

    monkeypatch.setattr(module, failing, fail)
    assert predict("a.jpg", "b.jpg", "c.jpg", "d.jpg") == 1 and names(results()) == ["a.jpg"]
    line = only_message(capsys)
    assert "Out of memory. It ran out on b.jpg. Lower" in line


def test_an_input_never_replaces_the_result_of_another_with_its_name(predict, photo):
    for folder, pixels in (("monday", photo), ("tuesday", photo[:40])):
        Path(folder).mkdir()
        Image.fromarray(pixels).save(f"{folder}/a.png")
    assert predict("monday") == 0
    first = Path("out/panoptic/a.png").read_bytes()
    assert predict("tuesday") == 0 and predict("tuesday") == 0
    assert Path("out/panoptic/a.png").read_bytes() == first
    assert predict(str(Path("monday").rename("moved"))) == 0
    assert sorted(path.name for path in Path("out/panoptic").iterdir()) == ["a-2.png", "a.png"]
