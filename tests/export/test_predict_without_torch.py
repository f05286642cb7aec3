"""An ONNX file gives tiles, video and every format where torch cannot be imported."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.evaluation.helpers import read_json, read_png
from tests.inference.test_command import results
from tests.inference.test_video import save_video
from upsnet.cli import main
from upsnet.inference.writers import WRITERS

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

SCRIPT = "import sys; sys.modules['torch'] = None; from upsnet.cli import main; sys.exit(main())"


def test_tiles_video_and_formats(released, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scenes = [np.array(Image.open(photo)) for photo in photos]
    Image.fromarray(np.vstack([np.hstack(scenes[:2]), np.hstack(scenes[2:])])).save("mosaic.png")
    save_video(Path("clip.avi"), "MJPG", count=2)
    tiles = ["test.scale=1", "test.tile=96"]
    words = ["predict", "--weights", released, "--output", "out", "--format", ",".join(WRITERS), *tiles]
    done = subprocess.run([sys.executable, "-c", SCRIPT, *words, "mosaic.png", "clip.avi"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()

    assert [image.get("frame") for image in results()] == [None, 0, 1] and Path("out/overlays/clip.mp4").is_file()
    for name in WRITERS:
        mark = read_json(Path("out", name, "upsnet-predictions.json"))
        assert mark["complete"] and list(mark["images"]) == ["mosaic", "clip_000000", "clip_000001"]
    segments = [len(each["segments_info"]) for each in read_json(Path("out/panoptic.json"))["annotations"]]
    assert len(read_json(Path("out/coco/annotations.json"))["annotations"]) == sum(segments)

    def agreement(*settings):
        weights = str(released.with_name("model.safetensors"))
        assert main(["predict", "--weights", weights, "--output", "torch", "mosaic.png", *settings]) == 0
        return (read_png("torch/panoptic/mosaic.png") == read_png("out/panoptic/mosaic.png")).mean()

    assert agreement(*tiles) > 0.999 > agreement("test.scale=1", "test.tile=128")
