"""The snippets of docs/deployment.md, and `upsnet.load`, each in an interpreter that cannot import torch."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("onnx")

import upsnet
from upsnet.export.check import agreeing_pixels
from upsnet.inference.prediction import Prediction
from upsnet.io.images import read_pixels

PAGE = Path(__file__).parents[2] / "docs/deployment.md"
ONNX_RUNTIME, OPENVINO = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
QUIET = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
PROGRAM = """
import sys
sys.modules.update(dict.fromkeys({blocked}))  # importing any of these now fails
import numpy
images = list(numpy.load({folder!r} + "/images.npz").values())
image = images[0]
{code}
for number, image in enumerate(images):
    {again}
    numpy.savez({folder!r} + f"/{{number}}.npz", ids, category_ids, scores)
"""
# Importing it here would send telemetry.
needs_openvino = pytest.mark.skipif(find_spec("openvino") is None, reason="needs openvino")


def run_without_torch(code, file, images, folder, also_blocked=()):
    """Run the code beside `file`, and the line that sets `ids` again for each image. Compare each with PyTorch's."""
    np.savez(folder / "images.npz", *images)
    again = next(line for line in code.splitlines() if line.startswith("ids, "))
    program = PROGRAM.format(blocked=["torch", "onnx", *also_blocked], folder=str(folder), code=code, again=again)
    subprocess.run([sys.executable, "-c", program], cwd=file.parent, env=os.environ | QUIET, check=True, timeout=300)
    as_the_graph = ["test.find_scale=false", "test.raise_caps=false"]  # which runs each image once
    model, instances = upsnet.load(file.with_suffix(".safetensors"), "cpu", as_the_graph), []
    for number, image in enumerate(images):
        wanted, (ids, category_ids, scores) = model(image), np.load(folder / f"{number}.npz").values()
        classes = np.array([[each.id for each in wanted.categories].index(id_) for id_ in category_ids])
        assert (ids.dtype, category_ids.dtype, scores.dtype) == (np.int32, np.int64, np.float32)
        found = Prediction(image, ids, classes, scores, wanted.categories)
        assert agreeing_pixels(replace(wanted, things=None), found) >= 0.99 * ids.size
        instances.append(sum(segment.isthing for segment in wanted.segments))
    return instances


@pytest.fixture(scope="module")
def images(photos):
    first, second, third = map(read_pixels, photos[:3])
    return [first, second[:41], third.repeat(3, 0).repeat(4, 1), np.full((50, 60, 3), 128, np.uint8)]


def test_the_five_lines_need_only_onnx_runtime_and_numpy(released, images, tmp_path):
    assert len([line for line in ONNX_RUNTIME.splitlines() if line]) == 5
    code = f"{ONNX_RUNTIME}assert all(type(name) is str and mask.any() for name, _, mask in segments) and segments"
    instances = run_without_torch(code, released, images, tmp_path, also_blocked=["upsnet", "cv2", "PIL"])
    assert instances[0] > 0 and instances[-1] == 0


def test_load_and_predict_need_no_torch(released, images, photos, tmp_path):
    words = ["predict", "--weights", "model.onnx", "--output", str(tmp_path / "out"), "--format=coco", str(photos[0])]
    code = f"""import upsnet, upsnet.cli
assert upsnet.cli.main({words}) == 0
predict = upsnet.load("model.onnx")
def columns(p): return p.ids, [s.category_id for s in p.segments], p.scores
ids, category_ids, scores = columns(predict([image])[0])"""
    ordinary = [*images[:2], images[3]]  # the search for a scale, as for the large one, needs `onnx`
    assert sum(run_without_torch(code, released, ordinary, tmp_path)) > 0
    assert len(list((tmp_path / "out/panoptic").glob("*.png"))) == 1


@needs_openvino
def test_openvino_runs_a_trained_model(released, images, tmp_path):
    instances = run_without_torch(OPENVINO, released, images, tmp_path, also_blocked=["onnxruntime"])
    assert instances[0] > 0 and instances[-1] == 0


@needs_openvino
@pytest.mark.parametrize("name", ["balanced", "dynamic"])
def test_openvino_runs_todays_options(name, exported, images, tmp_path):
    assert sum(run_without_torch(OPENVINO, exported(name)[0], images[:3], tmp_path, ["onnxruntime"])) > 5
