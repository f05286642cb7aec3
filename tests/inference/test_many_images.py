"""Ranks give the files of one process, a killed command goes on to the same files, and memory stays flat."""

import gc
import io
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

from tests.inference.test_command import before_image, names, results, save
from tests.inference.test_video import save_video
from tests.inference.test_writers import ALL, scene
from upsnet.cli import main, parse
from upsnet.commands import predict as command
from upsnet.errors import InputError, TerminatedError
from upsnet.inference import files
from upsnet.inference.prediction import Prediction
from upsnet.inference.predictor import Predictor
from upsnet.inference.writers import panoptic

RELEASES = Path(__file__).parents[1] / "release"


def every_file(folder):
    paths = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".upsnet-lock"]
    return {path.relative_to(folder): zlib.crc32(path.read_bytes()) for path in paths}


@pytest.fixture
def mixed(predict, photo):
    """Images of one name, unreadable ones and a video."""
    save(photo, "p/a.jpg", "p/a.png", "p/c.jpg", "p/sub/d.png")
    Path("p/b.jpg").write_text("damaged")
    Path("p/e.mp4").write_text("damaged")
    save_video(Path("p/v.avi"), "MJPG", count=3)


@pytest.fixture
def seen(monkeypatch):
    return stand_in(monkeypatch)


def stand_in(monkeypatch):
    """The names of what a quick stand-in for the model is given. Its results depend on the pixels and settings."""
    given = []

    def call(self, pixels, name):
        given.append(Path(name).name)
        ids = np.resize(np.roll(scene(75, 100), int(pixels.sum()) + self.test.size), pixels.shape[:2])
        return Prediction(pixels, ids, np.array([0, 2, 2, 3]), np.array([1, 0.9, 0.8, 0.7]), self.categories)

    monkeypatch.setattr(Predictor, "predict", call)
    return given


class Rank:
    """One of several threads that stand for processes."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self._slots, self._barrier = rank, len(slots), slots, barrier

    def allgather(self, value):
        self._slots[self.rank] = value
        self._barrier.wait()
        values = list(self._slots)
        self._barrier.wait()
        return values


def in_threads(size, weights, *words):
    """Return rank 0's problems."""
    args, slots = parse(["predict", "--weights", str(weights), *words]), [None] * size
    barrier = threading.Barrier(size, timeout=60)
    with ThreadPoolExecutor(size) as pool:
        ranks = [Rank(rank, slots, barrier) for rank in range(size)]
        return next(pool.map(lambda rank: command._predict(args, command._options(args), "cpu", rank), ranks))


@pytest.fixture(autouse=True)
def log_level(caplog):
    caplog.set_level("INFO", "upsnet")  # which is put back afterwards, as the ranks change it


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_share_the_work_and_write_the_same_bytes(predict, weights, mixed, seen, size):
    assert predict("p", "--format", ALL) == 2
    assert len(in_threads(size, weights, "p", "--format", ALL, "--output", "shared")) == 2
    assert every_file("shared") == every_file("out") and len(results()) == 7
    assert sorted(seen[:7]) == sorted(seen[7:])


def test_sigterm_on_one_rank_ends_all_and_other_ranks_go_on(predict, weights, mixed, seen, monkeypatch):
    assert predict("p", output="whole") == 2
    run = files._Share.run

    def stopping(self, write, stop):
        if self.ranks.rank == 1:
            stop.set()
        run(self, write, stop)

    with monkeypatch.context() as patch, pytest.raises(TerminatedError):
        patch.setattr(files._Share, "run", stopping)
        in_threads(2, weights, "p", "--output", "out")
    assert names(results()) == ["p/a.jpg", "p/a.png"]
    seen.clear()
    in_threads(3, weights, "p", "--output", "out")
    assert every_file("out") == every_file("whole") and sorted(seen) == ["c.jpg", "d.png", *["v.avi"] * 3]


def test_ranks_that_read_different_videos_are_refused(predict, weights, mixed, seen, monkeypatch):
    frames = files._Share._video_frames
    monkeypatch.setattr(
        files._Share, "_video_frames", lambda self, item: (each for each in frames(self, item) if not self.ranks.rank)
    )
    with pytest.raises(InputError, match="different frames"):
        in_threads(2, weights, "p/v.avi", "--output", "out")


@pytest.mark.parametrize("earlier", [False, True])
def test_a_command_killed_at_any_file_goes_on_to_the_same_bytes(predict, photo, seen, monkeypatch, earlier):
    save(photo, "p/a.jpg", "p/a.png", "old.jpg")
    save_video(Path("p/v.avi"), "MJPG", count=2)
    if earlier:
        assert predict("old.jpg") == 0 and predict("p", "--format", "coco", "test.size=48") == 0
    replace, killed = Path.replace, []

    def copying(source, target):
        if ".upsnet-scratch" not in str(target):
            killed.append(shutil.copytree("out", f"killed{len(killed)}"))
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        patch.setattr(panoptic, "SECONDS_BETWEEN_SAVES", 0 if earlier else 1000)
        assert predict("p", "--format", "coco") == 0
    counts = []
    for folder in killed:
        seen.clear()
        assert predict("p", "--format", "coco", output=folder) == 0
        assert every_file(folder) == every_file("out"), folder
        counts.append(len(seen))
    assert counts == sorted(counts, reverse=True) and set(counts) == {0, 1, 2, 3, 4}


@pytest.mark.parametrize(
    ("change", "words", "again"),
    [
        (lambda: None, [], "c"),
        (lambda: Path("out/.upsnet-journal").write_bytes(Path("out/.upsnet-journal").read_bytes()[:-9]), [], "bc"),
        (lambda: shutil.copy("b.jpg", "a.jpg"), [], "ac"),
        (lambda: os.remove("out/overlays/a.jpg"), [], "ac"),
        (lambda: Path("out/panoptic/b.png").write_text("corrected"), [], "bc"),
        (lambda: None, ["--legend"], "abc"),
        (lambda: None, ["--pixel-size", "1mm"], "abc"),
        (lambda: None, ["test.size=48"], "abc"),
        (lambda: None, ["--format", "yolo"], "c"),
    ],
)
def test_only_what_is_still_true_counts_as_done(predict, photo, seen, monkeypatch, change, words, again):
    save(photo, *(images := ["a.jpg", "b.jpg", "c.jpg"]))
    before_image(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGTERM))
    assert predict(*images) == 143
    change()
    seen.clear()
    assert predict(*images, *words) == 0 and names(results()) == images
    assert "".join(name[0] for name in seen) == again


def bytes_held_while_predicting(weights, folder):
    """What our own code holds before the images 50, 100 and 150."""
    monkeypatch, held = pytest.MonkeyPatch(), []
    monkeypatch.chdir(folder)
    monkeypatch.setattr("upsnet.storage.disk_dict._KEYS_AT_A_TIME", 10)
    monkeypatch.setattr(files, "LARGE_PIXELS", 0)  # so that no other image is under way
    stand_in(monkeypatch)

    def measure():
        # A text file holds the strings of its last 8 kB, so their number would depend on the length of the paths.
        for each in gc.get_objects():
            if type(each) is io.TextIOWrapper and not each.closed:
                each.flush()
        gc.collect()
        # Python's caches fill too: that of attributes, with names made in our frames, and others elsewhere.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        ours = [tracemalloc.Filter(True, f"*/{name}*") for name in ("upsnet/inference/", "storage/ownership", "json/")]
        held.append(sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces))

    before_image(monkeypatch, 20, tracemalloc.start)
    for number in (50, 100, 150):
        before_image(monkeypatch, number, measure)
    assert (
        main(["predict", "--weights", str(weights), "p", "--output", "out", "--format", "coco,csv", "--no-overlays"])
        == 0
    )
    return held


def test_memory_does_not_grow_with_the_images(predict, weights, photo):
    for number in range(150):
        save(photo[:8, :8], f"p/{number:03d}.png")
    # In a process of its own, as what earlier tests left in this one would count.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        held = pool.submit(bytes_held_while_predicting, weights, Path.cwd()).result()
    # A leak shows in both spans, and a table of Python's that is resized in only one.
    assert min(held[1] - held[0], held[2] - held[1]) < 50 * 50


LAUNCHERS = {
    "devices": [sys.executable, "-m", "upsnet", "predict", "--devices", "2"],
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"],
    "horovodrun": [
        str(Path(sys.executable).with_name("horovodrun")),
        "-np",
        "2",
        "--gloo",
        "--network-interface",
        "lo",
    ],
}


@pytest.mark.parametrize(
    ("launcher", "model"),
    [
        ("devices", "model.onnx"),
        *(pytest.param(name, "finished/model.safetensors", marks=pytest.mark.slow) for name in LAUNCHERS),
    ],
)
def test_real_ranks_write_the_same_bytes(mixed, monkeypatch, launcher, model):
    pytest.importorskip("horovod" if launcher == "horovodrun" else "onnxruntime")
    for name, value in {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": RELEASES.parents[1]}.items():
        monkeypatch.setenv(name, str(value))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    alone = LAUNCHERS["devices"][:4]
    rest = {"devices": [], "torchrun": [f"--master-port={port}", *alone[1:]], "horovodrun": alone}[launcher]
    words = ["--weights", str(RELEASES / "0.2.0" / model), "--device", "cpu", "p", "--format", ALL, "--output"]
    assert subprocess.run([*alone, *words, "out"]).returncode == 2
    done = subprocess.run([*LAUNCHERS[launcher], *rest, *words, "shared"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 2 or (done.returncode and launcher != "devices")
    assert (done.stdout + done.stderr).count("Not every input could be read") == 1
    assert every_file("shared") == every_file("out") and len(results()) == 7


@pytest.mark.slow
def test_a_real_kill_is_gone_on_from(predict, photo, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setenv("PYTHONPATH", str(RELEASES.parents[1]))
    save(photo, *(f"p/{number:02d}.jpg" for number in range(60)))
    words = [*LAUNCHERS["devices"][:4], "--weights", str(RELEASES / "0.2.0/model.onnx"), "p", "--format", "yolo,csv"]
    subprocess.run([*words, "--output", "whole"], check=True)
    for name in ("out/panoptic/10.png", "out/overlays/30.jpg", "out/yolo"):
        with subprocess.Popen([*words, "--output", "out"]) as process:
            while process.poll() is None and not os.path.exists(name):
                time.sleep(0.001)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    subprocess.run([*words, "--output", "out"], check=True)
    assert every_file("out") == every_file("whole")
