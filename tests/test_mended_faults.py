"""Wrong results that release 0.2 gave by default, as a user meets them.

Only documented names are used, so these tests also run against that release, where each fails on its assertion. The
tests beside each subject go further, and are quicker.
"""

import json
import re
import shutil
import tomllib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import yaml
from PIL import Image

import upsnet
from upsnet.cli import main
from upsnet.config import load_config

pytestmark = pytest.mark.slow
REPOSITORY = Path(upsnet.__file__).parents[1]
RELEASES = Path(__file__).parent / "release"
SCENES, MODEL, ONNX = (
    RELEASES / name for name in ("0.1.0/scenes", "0.2.0/finished/model.safetensors", "0.2.0/model.onnx")
)
WHOLE = ["test.size=576", "test.max_size=576"]  # for a mosaic of 9x9 photos
PHOTOS = [np.array(Image.open(path)) for path in sorted(SCENES.glob("train/*.jpg"))]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(root, output="run", **settings):
    """One step of the stored model's network, under today's defaults for all else."""
    network = yaml.safe_load(MODEL.with_name("config.yaml").read_text())["model"]
    del network["rpn"]["test_proposals"], network["learn_unlabelled"], network["pixel_ranges"]
    schedule = {"steps": 1, "batch_size": 1, "lr": 1e-9, "validate_every": None, "final_eval": False}
    recipe = {"model": network, "train": schedule, "data": {"sizes": 64, "workers": 0}}
    recipe["test"] = {"size": 64, "stuff_area_limit": 16}
    (file := Path(f"{output}.yaml")).write_text(yaml.safe_dump(recipe))
    dotted = {key.replace("__", "."): value for key, value in settings.items()}
    return upsnet.train(file, {"data.root": root, "output": output} | dotted).weights


@pytest.fixture(scope="module")
def new_model(tmp_path_factory):
    return train(SCENES, str(tmp_path_factory.mktemp("new") / "run"), train__init_from=MODEL)


@pytest.fixture(scope="module")
def new_onnx(new_model):
    pytest.importorskip("onnxruntime")
    file = new_model.with_suffix(".onnx")
    assert main(["export", "--weights", str(new_model), "--output", str(file), *WHOLE]) == 0
    return file


def mosaic(side):
    return np.vstack([np.hstack([PHOTOS[(row * side + n) % 12] for n in range(side)]) for row in range(side)])


def count(prediction):
    return sum(segment.isthing for segment in prediction.segments)


def predict(*words, weights=MODEL):
    return main(["predict", "--weights", str(weights), "--output", "out", "--no-overlays", *words])


def export(classes, empty=0, first_id=1):
    """A COCO export of twelve photos, each with a square of every class, and then some with no annotation."""
    Path("set").mkdir()
    rng, annotations = np.random.default_rng(0), []
    for n in range(12 + empty):
        Image.fromarray(rng.integers(0, 256, (64, 64, 3), np.uint8)).save(f"set/{n}.png")
        for k, x in enumerate(rng.permutation([4, 34])[: len(classes) * (n < 12)].tolist()):
            square = {"segmentation": [[x, 9, x + 20, 9, x + 20, 29, x, 29]], "bbox": [x, 9, 20, 20]}
            annotations.append({"id": len(annotations), "image_id": n, "category_id": first_id + k} | square)
    images = [{"id": n, "file_name": f"{n}.png"} for n in range(12 + empty)]
    categories = [{"id": id_, "name": name} for id_, name in enumerate(classes, first_id)]
    Path("set/train.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return Path("set").absolute()


def setting(section, key):
    return yaml.safe_load(Path("run/config.yaml").read_text())[section][key]


def test_a_made_up_background_is_not_in_the_headline():
    metrics = upsnet.evaluate(train(export(["cat"]), train__steps=8, train__lr=0.01, train__warmup_steps=0))
    assert metrics["per_class"]["background"]["iou"] > 0 and metrics["miou"] == metrics["miou_things"]


def test_a_mosaic_is_not_shrunk():
    found, in_tiles = (count(upsnet.load(MODEL, "cpu", given)(mosaic(6))) for given in ([], ["test.scale=trained"]))
    assert found == in_tiles > 30


def test_the_count_of_a_crowded_image_is_not_cut(new_model):
    assert count(upsnet.load(new_model, "cpu", WHOLE)(mosaic(9))) > 100


def test_nor_is_it_with_an_onnx_file(new_onnx):
    assert count(upsnet.load(new_onnx)(mosaic(9))) > 100


def test_the_graph_adds_up_no_integers_by_scattering(new_onnx):
    onnx = pytest.importorskip("onnx")
    graphs, types, scattered = [onnx.shape_inference.infer_shapes(onnx.load(new_onnx)).graph], {}, []
    for graph in graphs:
        types |= {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
        for node in graph.node:
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            if node.op_type == "ScatterElements" and any(each.name == "reduction" for each in node.attribute):
                scattered.append(node.output[0])
    assert {types[name] for name in scattered} <= {onnx.TensorProto.FLOAT}


def test_a_damaged_packet_costs_one_frame():
    writer = cv2.VideoWriter("a.avi", cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"MJPG"), 25, (64, 64))
    for photo in PHOTOS:
        writer.write(photo)
    writer.release()
    content = bytearray(Path("a.avi").read_bytes())
    start = [found.start() for found in re.finditer(b"\xff\xd8", content)][4]
    stop = content.index(b"\xff\xd9", start) + 2
    Path("a.avi").write_bytes(content[:start] + bytes(stop - start) + content[stop:])
    assert (predict("a.avi"), len(list(Path("out/panoptic").glob("*.png")))) == (2, 11)


def test_an_animation_gives_every_frame():
    first, *others = map(Image.fromarray, PHOTOS[:3])
    first.save("a.webp", save_all=True, append_images=others)
    assert (predict("a.webp"), len(list(Path("out/panoptic").glob("*.png")))) == (0, 3)


def test_a_fourth_band_is_refused():
    tifffile.imwrite(
        "a.tif", np.dstack([PHOTOS[0], PHOTOS[1][..., 0]]), photometric="minisblack", planarconfig="contig"
    )
    assert predict("a.tif") == 2


def test_an_altered_graph_is_refused():
    onnx = pytest.importorskip("onnx")
    model = onnx.load(ONNX)
    largest = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    largest.raw_data = bytes(len(largest.raw_data))
    onnx.save(model, "m.onnx")
    assert predict(str(SCENES / "val"), weights="m.onnx") == 2


def test_much_that_is_unlabelled_is_learnt_as_void():
    train(export(["road", "cat"]), data__stuff=["road"])
    assert setting("model", "learn_unlabelled") is True


def test_many_images_without_annotations_are_asked_about():
    assert main(["check-data", str(export(["cat"], empty=8))]) == 1


def test_coco_predictions_have_no_category_0():
    assert predict("set/0.png", "--format", "coco", weights=train(export(["cat"], first_id=0))) == 0
    assert 0 not in [each["id"] for each in json.loads(Path("out/coco/annotations.json").read_text())["categories"]]


def test_sided_classes_are_not_mirrored():
    small = load_config("small")
    train(export(["left door", "right door"]), data__flip="auto" if "data.flip" in small.auto else small.data.flip)
    assert setting("data", "flip") is False


def test_settings_that_describe_the_data_carry_over():
    train(root := export(["cat", "dog"]), train__init_from=train(root, "first", data__flip=False, data__drop=["dog"]))
    assert (setting("data", "flip"), setting("data", "drop")) == (False, ["dog"])


def test_a_copy_of_a_training_image_is_not_scored(new_model):
    shutil.copytree(SCENES, "set")
    shutil.copy("set/train/train_00000.jpg", "set/val/val_00000.jpg")
    assert upsnet.evaluate(new_model, {"data.root": "set"})["images"] == 3


def test_one_overlong_polygon_costs_only_its_image():
    for folder in ("images", "labels"):
        Path("set", folder).mkdir(parents=True)
    for n, photo in enumerate(PHOTOS):
        Image.fromarray(photo).save(f"set/images/{n}.png")
        Path(f"set/labels/{n}.txt").write_text("0" + " 0.1 0.1 0.6 0.1 0.6 0.7" * (1 if n else 43_000))
    assert main(["check-data", "set"]) == 0


def test_large_leaves_its_precision_to_the_card():
    assert load_config("large").train.precision == "auto"


def test_small_fits_its_passes_and_workers_to_the_device():
    assert {"data.workers", "train.images_per_pass"} <= set(load_config("small").auto)


def test_onnx_runtime_may_not_fall_back_to_the_cpu(monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    cpu, session = ["CPUExecutionProvider"], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", *cpu])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda graph, *_, **__: session(graph, providers=cpu))
    with pytest.raises(ValueError, match="cuda"):
        upsnet.load(ONNX, "cuda")


def test_the_manual_does_not_promise_tensorrt_a_graph_with_scan_outputs():
    loops = [node for node in pytest.importorskip("onnx").load(ONNX).graph.node if node.op_type == "Loop"]
    has_scan_outputs = any(len(node.output) > len(node.input) - 2 for node in loops)
    assert has_scan_outputs == ("will probably refuse" in (REPOSITORY / "docs/deployment.md").read_text())


@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("numpy", "2"),
        ("opencv-python-headless", "4.12"),
        ("pillow", "11.3"),
        ("wandb", "0.19.10"),
    ],
)
def test_the_lower_bounds_exclude_versions_that_give_wrong_results(name, least):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    listed = " ".join(
        word for words in (project["dependencies"], *project["optional-dependencies"].values()) for word in words
    )
    bounds = [[*map(int, bound.split("."))] for bound in re.findall(rf"{name}>=([0-9.]+)", listed)]
    assert min(bounds, default=[0]) >= [*map(int, least.split("."))]
