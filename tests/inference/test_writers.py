import csv
import json
import os
import shutil
import signal
import sqlite3
import weakref
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import tifffile
import yaml
from PIL import Image
from pycocotools.coco import COCO

from tests.evaluation.helpers import read_json, save_untrained_model
from tests.inference.test_command import before_image, results, save, snapshot
from tests.inference.test_outlines import by_pixel_centres
from upsnet.config import DataConfig
from upsnet.data.formats.brush import decode_brush
from upsnet.data.opening import open_training
from upsnet.data.shapes import MAX_POINTS
from upsnet.inference import files, writers
from upsnet.inference.outlines import signed_area, trace
from upsnet.inference.prediction import Prediction
from upsnet.inference.predictor import Predictor
from upsnet.inference.writers.tables import as_text
from upsnet.io.channels import to_rgb
from upsnet.io.images import read_ids, read_image, read_pixels
from upsnet.structures.categories import Categories, Category

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # inside pycocotools

ALL = ",".join(writers.WRITERS)
NAMES = ["sky", "car", "car", "[b]dog"]


def scene(height, width):
    """Stuff with holes and to the last pixel, an object in two parts, a ring around an object, and void."""
    ids = np.ones((height, width), np.int32)
    ids[5:15, 5:20] = ids[30:33, 8:12] = ids[20, 30] = 2
    ids[10:40, 40:60], ids[20:30, 45:55] = 3, 4
    ids[50:, :30] = ids[22:24, 47:49] = 0
    return ids


@pytest.fixture(autouse=True)
def model_that_finds_the_scene(monkeypatch):
    def call(self, pixels, name):
        categories = self.categories
        classes = np.array([0, *(categories.num_stuff + n for n in (0, 0, 1))])
        rgb = to_rgb(pixels)
        return Prediction(rgb, scene(*rgb.shape[:2]), classes, np.array([1, 0.9, 0.8, 0.7]), categories)

    monkeypatch.setattr(Predictor, "predict", call)


def read_coco(shape):
    coco = COCO("out/coco/annotations.json")
    return [(coco.cats[a["category_id"]]["name"], coco.annToMask(a) > 0) for a in coco.imgToAnns[1]]


def read_labelme(shape):
    groups = {}
    for item in read_json(Path("out/labelme/a.json"))["shapes"]:
        groups.setdefault((item["label"], item["group_id"]), []).append(np.array(item["points"]))
    return [(label, by_pixel_centres(rings, shape)) for (label, _), rings in groups.items()]


def read_yolo(shape):
    names = yaml.safe_load(Path("out/yolo/data.yaml").read_text())["names"]
    rows = [np.array(line.split(), float) for line in Path("out/yolo/labels/a.txt").read_text().splitlines()]
    return [(names[row[0]], by_pixel_centres([row[1:].reshape(-1, 2) * shape[::-1]], shape)) for row in rows]


def read_label_studio(shape):
    (task,) = read_json(Path("out/label-studio/tasks.json"))
    values = [region["value"] for region in task["predictions"][0]["result"]]
    offered = {label.get("value") for label in ElementTree.parse("out/label-studio/config.xml").iter("Label")}
    assert offered >= set(NAMES)
    return [(value["brushlabels"][0], decode_brush(value["rle"], *shape)) for value in values]


def rings_of(feature):
    geometry = feature["geometry"]
    parts = geometry["coordinates"] if geometry["type"] == "MultiPolygon" else [geometry["coordinates"]]
    assert all(ring[0] == ring[-1] for part in parts for ring in part)
    assert all((signed_area(np.array(ring)) > 0) == (n == 0) for part in parts for n, ring in enumerate(part))
    return [np.array(ring) for part in parts for ring in part]


def read_geojson(shape):
    features = read_json(Path("out/geojson/a.geojson"))["features"]
    return [(f["properties"]["classification"]["name"], by_pixel_centres(rings_of(f), shape)) for f in features]


def table(name):
    with open(f"out/csv/{name}.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_every_format_keeps_every_pixel_hole_and_part(predict, photo):
    save(photo, "a.png")
    assert predict("a.png", "--format", ALL) == 0
    ids = scene(75, 100)
    expected = sorted((name, (ids == n).tobytes()) for n, name in enumerate(NAMES, start=1))
    for read in (read_coco, read_labelme, read_yolo, read_label_studio, read_geojson):
        assert sorted((name, mask.tobytes()) for name, mask in read(ids.shape)) == expected, read.__name__
    for copy in ("coco/images", "labelme", "yolo/images", "label-studio/images"):
        assert Path("out", copy, "a.png").read_bytes() == Path("a.png").read_bytes()


def test_the_tables_measure_and_count(predict, photo):
    save(photo, "=1+1.png")
    assert predict("=1+1.png", "--format", "csv") == 0
    ring = table("objects")[2]
    rows, columns = np.nonzero(scene(75, 100) == 3)
    assert (ring["name"], ring["class"], ring["score"], ring["area"]) == ("'=1+1", "car", "0.8", "500")
    assert [ring[side] for side in ("x1", "y1", "x2", "y2")] == ["40", "10", "60", "40"]
    assert (float(ring["centroid_x"]), float(ring["centroid_y"])) == (columns.mean() + 0.5, rows.mean() + 0.5)
    assert float(ring["perimeter"]) == pytest.approx(100 + 40, rel=0.08)
    (counts,), source = table("counts"), os.path.realpath("=1+1.png")
    assert counts == {"name": "'=1+1", "image": source, "frame": "", "objects": "3", "car": "2", "[b]dog": "1"}


@pytest.mark.parametrize("start", ["=", "+", "-", "@", " =", "\t=", "\n=", '"=', "\uff1d"])
def test_no_name_can_be_a_formula(start):
    assert as_text(f"{start}A1").startswith("'") and as_text(f"a;{start}A1").startswith("a;'")
    assert as_text("a-b=c") == "a-b=c"


SCALE, TIE = (33550, "d", 3, (0.5, 2.0, 0)), (33922, "d", 6, (10, 20, 0, 500_005, 3_999_960, 0))
MATRIX = (34264, "d", 16, (0, 1, 0, 500_000, 2, 0, 0, 4_000_000, *[0] * 7, 1))


@pytest.mark.parametrize(
    ("tags", "raster_type", "epsg", "bounds", "warning"),
    [
        ([SCALE, TIE], 1, 32633, (500_022.5, 3_999_940, 500_027.5, 3_999_960), ""),
        ([SCALE, TIE], 2, 32633, (500_022.25, 3_999_941, 500_027.25, 3_999_961), ""),
        ([MATRIX], 1, 32767, (500_020, 4_000_090, 500_030, 4_000_110), "no EPSG code"),
        ([TIE], 1, 32633, (45, 20, 55, 30), "only control points"),
    ],
)
def test_a_geotiff_gives_map_coordinates(predict, photo, capsys, tags, raster_type, epsg, bounds, warning):
    keys = (34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, raster_type, 3072, 0, 1, epsg))
    tifffile.imwrite("a.tif", photo, extratags=[*tags, keys])
    assert predict("a.tif", "--format", "geojson") == 0
    collection = read_json(Path("out/geojson/a.geojson"))
    points = np.vstack(rings_of(collection["features"][-1]))
    assert (*points.min(0), *points.max(0)) == bounds
    assert ("EPSG::32633" in json.dumps(collection)) == (not warning)
    assert warning in capsys.readouterr().err


ESRI = 'ESRI PE String = PROJCS["{}",GEOGCS["GCS_WGS_1984"],PROJECTION["Mercator_Auxiliary_Sphere"]]|'


@pytest.mark.parametrize(
    ("keys", "citation", "epsg"),
    [
        ({1024: 32767, 2048: 4326, 3076: 9001}, ESRI.format("WGS_1984_Web_Mercator_Auxiliary_Sphere"), 3857),
        ({1024: 32767, 2048: 4326, 3076: 9001}, ESRI.format("Mine"), None),
        ({1024: 1, 2048: 4326, 3072: 32767}, "|", None),
        ({2048: 4326, 3075: 7}, "|", None),
        ({1024: 3, 2048: 4326}, "|", None),
        ({1024: 2, 2048: 4269}, "|", 4269),
        ({2048: 4269}, "|", 4269),
    ],
)
def test_a_projection_is_never_taken_for_its_geographic_system(predict, photo, keys, citation, epsg):
    directory = [1, 1, 0, len(keys), *(n for key, value in keys.items() for n in (key, 0, 1, value))]
    tags = [SCALE, TIE, (34735, "H", len(directory), directory), (34737, "s", 0, citation)]
    tifffile.imwrite("a.tif", photo, extratags=tags)
    assert predict("a.tif", "--format", "geojson") == 0
    named = epsg and {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{epsg}"}}
    assert read_json(Path("out/geojson/a.geojson"))["crs"] == named


def test_coco_has_no_category_0_and_the_other_ids_stay(predict, photo, tmp_path):
    members = (Category(0, "sky", False), Category(7, "car", True), Category(3, "[b]dog", True))
    save_untrained_model(tmp_path / "w", Categories(members))
    save(photo, "a.png")
    assert predict("a.png", "--weights", "w", "--format", "coco") == 0
    assert [c["id"] for c in read_json(Path("out/coco/annotations.json"))["categories"]] == [8, 7, 3]
    assert sorted(name for name, _ in read_coco(None)) == sorted(NAMES)
    assert [c["id"] for c in read_json(Path("out/panoptic.json"))["categories"]] == [0, 7, 3]


def test_turned_photos_odd_names_and_frames_get_upright_copies(predict, photo):
    exif = Image.Exif()
    exif[274] = 6
    save(photo, "p/50% #1.png", "p/upsnet-predictions.png", os.fsdecode(b"p/\xff.png"))
    Image.fromarray(photo).save("p/turned.png", exif=exif)
    video = cv2.VideoWriter("p/v.avi", cv2.CAP_OPENCV_MJPEG, cv2.VideoWriter.fourcc(*"MJPG"), 12, (104, 72))
    for grey in (50, 200):
        video.write(np.full((72, 104, 3), grey, np.uint8))
    video.release()
    assert predict("p", "--format", ALL) == 0
    with Image.open("out/labelme/turned.png") as copy:
        assert np.array_equal(copy, np.rot90(photo, -1)) and not copy.getexif()
    assert [read_image(f"out/yolo/images/v_00000{n}.jpg").mean() for n in (0, 1)] == pytest.approx([50, 200], abs=3)
    links = [task["data"]["image"].partition("?d=")[2] for task in read_json(Path("out/label-studio/tasks.json"))]
    assert len(links) == len(table("counts")) == len(list(Path("out/labelme").glob("*.json"))) - 1 == 6
    assert all("#" not in link and Path("out/label-studio", unquote(link)).is_file() for link in links)


def test_one_models_commands_add_up_even_if_the_first_inputs_are_gone(predict, photo):
    save(photo, "a.png", "b.png")
    assert predict("a.png", "--format", ALL) == 0
    os.remove("a.png")
    assert predict("b.png", "--format", ALL) == 0
    assert [row["name"] for row in table("counts")] == ["b", "a"]
    assert sorted(os.listdir("out/coco/images")) == ["a.png", "b.png"]


def test_two_models_never_share_a_formats_folder(predict, photo, capsys):
    save(photo, "a.png", "b.png")
    assert predict("a.png", "b.png", "--format", "yolo,csv") == 0
    before = snapshot()
    assert predict("a.png", "--format", "yolo", "test.size=48") == 2
    assert "b.png" in capsys.readouterr().err and snapshot() == before
    assert predict("a.png", "b.png", "--format", "yolo", "test.size=48") == 0
    assert "out/csv still holds" in capsys.readouterr().err
    assert read_json(Path("out/yolo/upsnet-predictions.json"))["settings"]["test.size"] == 48


@pytest.mark.parametrize("name", ["labelme/a.json", "yolo/labels/a.txt", "coco/annotations.json", "coco/images/a.png"])
def test_a_folder_with_corrections_is_left_alone(predict, photo, monkeypatch, capsys, name):
    monkeypatch.setattr("upsnet.storage.ownership.LONG_LEDGER_BYTES", 0)  # shortening it must forget nothing
    save(photo, "a.png")
    arguments = ("a.png", "--format", name.partition("/")[0])
    assert predict(*arguments) == 0
    Path("out", name).write_text("corrected")
    before = snapshot()
    assert predict(*arguments) == 2
    assert name in capsys.readouterr().err and snapshot() == before
    Path("out", name).unlink()
    assert predict(*arguments) == 2
    shutil.rmtree(Path("out", arguments[-1]))
    save(photo, "b.png")
    assert [predict("b.png", *arguments[1:]) for _ in range(2)] == [0, 0]


def test_a_users_folder_with_a_formats_name_is_refused(predict, photo, capsys):
    save(photo, "coco/val/a.png")
    assert predict("coco", "--format", "coco", output=".") == 2
    assert "not upsnet's predictions" in capsys.readouterr().err and os.listdir("coco") == ["val"]


def test_a_users_own_writer_is_found_and_an_unknown_one_is_refused(predict, photo, monkeypatch, capsys):
    save(photo, "a.png")
    monkeypatch.setattr(writers, "_registered", {})
    assert predict("a.png", "--format", "boxes") == 2
    assert "labelme" in capsys.readouterr().err and not Path("out").exists()
    monkeypatch.setenv("UPSNET_PLUGINS", str(Path(__file__).parents[2] / "examples/box_writer.py"))
    assert predict("a.png", "--format", "boxes") == 0
    assert Path("out/boxes/a.txt").read_text().splitlines()[0] == "40 10 60 40 0.80 car"


@pytest.fixture
def predict_with(predict, photo, monkeypatch):
    """Predict three images with a writer of the test's own."""
    save(photo, "a.png", "b.png", "c.png")

    def run(write):
        monkeypatch.setattr(writers, "_registered", {})
        writers.register_writer("own", write)
        return predict("a.png", "b.png", "c.png", "--format", "own,csv")

    return run


def test_formats_are_written_as_results_arrive_and_hold_no_pixels_meanwhile(predict, photo, monkeypatch):
    save(photo, "a.png", "b.png", "c.png")
    read, while_the_model_runs = [], []

    def reading(path):
        read.append(weakref.ref(ids := read_ids(path)))
        return ids

    monkeypatch.setattr(files, "LARGE_PIXELS", 0)
    monkeypatch.setattr("upsnet.inference.writers.results.read_ids", reading)
    before_image(monkeypatch, 3, lambda: while_the_model_runs.extend(ids() is None for ids in read))
    assert predict("a.png", "b.png", "c.png", "--format", ALL) == 0
    assert len(read) == 3 and while_the_model_runs == [True, True]


def test_a_users_writer_may_use_what_is_tied_to_the_main_thread(predict_with):
    database = sqlite3.connect(":memory:")  # like pyplot's windows, it works only in the thread that made it

    def write(results, folder):
        folder.write_text("count.txt", str(database.execute("select ?", [len(results)]).fetchone()[0]))

    assert predict_with(write) == 0 and Path("out/own/count.txt").read_text() == "3"
    database.close()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_a_users_writer_at_once(predict_with, number, code):
    seen = []

    def write(results, folder):
        for result in results:
            seen.append(result.name)
            folder.write_text("a.txt", "")
            signal.default_int_handler(number, None) if number == signal.SIGINT else signal.raise_signal(number)

    assert predict_with(write) == code and seen == ["a"] and not Path("out/own").exists()


@pytest.mark.parametrize(
    ("take", "expected"),
    [
        (lambda results: [], ""),
        (lambda results: [next(iter(results))], "a100"),
        (lambda results: list(results)[::-1], "c98 b99 a100"),
        (lambda results: [*results, *results], "a100 b99 c98 a100 b99 c98"),
    ],
)
def test_a_writer_may_take_the_results_in_any_way(predict_with, take, expected):
    def write(results, folder):
        folder.write_text("./in/list.txt", " ".join(f"{each.name}{each.ids.shape[1]}" for each in take(results)))

    for _ in range(2):
        assert predict_with(write) == 0 and Path("out/own/in/list.txt").read_text() == expected


@pytest.mark.parametrize(("name", "code", "words"), [("../b.txt", 2, "cannot be the name"), (None, 1, "Traceback")])
def test_a_writer_that_fails_ends_the_command_and_changes_no_format(predict_with, capsys, name, code, words):
    def write(results, folder):
        for result in results:
            folder.write_text("a.txt" if result.name == "a" else name[:], "")

    assert predict_with(write) == code and words in capsys.readouterr().err
    assert len(results()) == 3 and sorted(path.name for path in Path("out").glob("*/")) == ["overlays", "panoptic"]


def test_a_correction_made_while_the_model_runs_is_kept(predict, photo, monkeypatch):
    save(photo, "a.png", "b.png")
    assert predict("a.png", "--format", "labelme") == 0
    before_image(monkeypatch, 2, lambda: Path("out/labelme/a.json").write_text("corrected"))
    assert predict("a.png", "b.png", "--format", "labelme") == 2
    assert Path("out/labelme/a.json").read_text() == "corrected" and not Path("out/labelme/b.json").exists()


def test_another_models_folder_stays_if_one_of_its_images_turns_out_unreadable(predict, photo):
    save(photo, "a.png", "b.png")
    assert predict("a.png", "b.png", "--format", "yolo") == 0
    before = snapshot("out/yolo")
    Path("b.png").write_text("damaged")
    assert predict("a.png", "b.png", "--format", "yolo", "test.size=48") == 2 and snapshot("out/yolo") == before


@pytest.mark.parametrize("stuff", ["sky", "background"])
def test_the_data_sets_are_read_back_as_they_are(predict, photo, categories, tmp_path, stuff):
    members = (Category(40, stuff, False), *categories.members[1 + (stuff == "background") :])
    save_untrained_model(tmp_path / "w", Categories(members))
    save(photo, "a.png")
    assert predict("a.png", "--weights", "w", "--format", ALL) == 0
    ids = scene(75, 100)
    if stuff == "background":  # it is not written, and the readers give it all that is unlabelled
        assert stuff not in Path("out/labelme/a.json").read_text() + Path("out/csv/objects.csv").read_text()
        ids[ids == 0] = 1
    expected = sorted((name, n > 1, (ids == n).tobytes()) for n, name in enumerate([stuff, *NAMES[1:]], start=1))
    for name in ("coco", "labelme", "yolo"):
        split, _ = open_training(DataConfig(root=Path("out", name), holdout=0))
        labelled = split.read(0)
        found = [(split.categories[index], labelled.ids == n) for n, index in enumerate(labelled.classes, start=1)]
        assert sorted((c.name, c.isthing, mask.tobytes()) for c, mask in found) == expected, name
        assert len(split) == 1 and np.array_equal(labelled.image, photo[:, :100])


@pytest.mark.parametrize(("name", "isthing"), [("yolo", False), ("labelme", False), ("labelme", True), ("yolo", True)])
def test_an_outline_past_the_readers_limit_reads_back(predict, monkeypatch, capsys, name, isthing):
    rows, columns = np.indices((180, 600))
    comb = ((columns + rows % 2) % 4 < 2) | (rows == 0)  # one part, with four turns in each row of each tooth
    assert sum(len(part.outer) for part in trace(comb)) > MAX_POINTS

    def call(self, pixels, name):
        classes = np.array([self.categories.num_stuff * isthing])
        return Prediction(pixels, comb.astype(np.int32), classes, np.ones(1), self.categories)

    monkeypatch.setattr(Predictor, "predict", call)
    Image.new("RGB", comb.shape[::-1]).save("a.png")
    assert predict("a.png", "--format", name, "--no-overlays") == 0
    split, _ = open_training(DataConfig(root=Path("out", name), holdout=0, background=False))
    labelled, is_simplified = split.read(0), "is simplified" in capsys.readouterr().err
    assert len(labelled.classes) == 1 and is_simplified == (name == "yolo" and isthing)
    assert ((labelled.ids == 1) == comb).mean() >= (0.7 if is_simplified else 1)


def test_an_image_whose_object_a_pixel_cannot_save_is_left_out_of_yolo(predict, photo, monkeypatch, capsys):
    monkeypatch.setattr("upsnet.inference.outlines.MAX_POINTS", 8)
    save(photo, "a.png")
    assert predict("a.png", "--format", "yolo,csv") == 2 and "too intricate for YOLO" in capsys.readouterr().err
    assert not list(Path("out/yolo").rglob("a.*")) and len(table("counts")) == 1


def test_predictions_in_a_data_folder_never_become_its_labels(predict, photo):
    save(photo, "data/a.png")
    shape = {"label": "mine", "points": [[2, 2], [30, 2], [30, 30]], "shape_type": "polygon"}
    labels = {"shapes": [shape], "imagePath": "a.png", "imageHeight": 75, "imageWidth": 100}
    Path("data/a.json").write_text(json.dumps(labels))
    for output in ("data", "data/predicted"):
        assert predict("data", "--format", ALL, output=output) == 0
        split, _ = open_training(DataConfig(root=Path("data"), holdout=0))
        assert len(split) == 1 and [category.name for category in split.categories] == ["background", "mine"]


def test_deep_images_keep_their_depth_in_a_data_set_and_browsers_get_a_view(predict):
    values = np.random.default_rng(0).integers(0, 4096, (75, 100, 5), np.uint16)
    exif = Image.Exif()
    exif[274] = 3
    tifffile.imwrite("a.tif", values, photometric="minisblack", planarconfig="contig")
    Image.fromarray(values[..., 0]).save("b.png", exif=exif)
    cv2.imwrite("c.ppm", values[..., :3])
    assert predict("a.tif", "b.png", "c.ppm", "--format", "coco,label-studio") == 0
    for source in map(Path, ("a.tif", "b.png", "c.ppm")):
        (copy,) = Path("out/coco/images").glob(f"{source.stem}.*")
        assert np.array_equal(read_pixels(copy), read_pixels(source))
        assert np.array_equal(read_pixels(f"out/label-studio/images/{source.stem}.png"), read_image(source))
    assert np.array_equal(tifffile.imread("out/coco/images/b.tif"), values[::-1, ::-1, 0])


@pytest.mark.parametrize("name", ["labelme", "coco", "yolo"])
def test_copies_that_were_encoded_anew_are_known_as_their_originals(predict, name):
    exif = Image.Exif()
    exif[274] = 6
    Path("p").mkdir()
    for n, suffix in enumerate([".jpg", ".jpg", ".png", ".ppm"]):
        image = Path(f"p/{n}{suffix}")
        Image.fromarray(np.random.default_rng(n).integers(0, 256, (75, 75, 3), np.uint8)).save(image, exif=exif)
        shape = {"label": "car", "points": [[2, 2], [30, 2], [30, 30]], "shape_type": "polygon"}
        image.with_suffix(".json").write_text(json.dumps({"shapes": [shape], "imagePath": image.name}))

    def used(*roots):
        splits = open_training(DataConfig(root=["p", *roots], ask=False))
        return sorted(split.info(i).path.parent.name for split in splits for i in range(len(split)))

    assert predict("p", "--format", name) == 0
    assert used(f"out/{name}") == ["p"] * 4
    save(np.zeros((75, 75, 3), np.uint8), "new.png")
    assert predict("new.png", "--format", name) == 0  # which keeps the earlier copies
    assert len(used(f"out/{name}")) == 5
    Path("out").rename("first")
    assert predict(f"first/{name}" + "/images" * (name != "labelme"), "--format", name) == 0  # copies of copies
    assert len(used(f"out/{name}")) == len(used(f"first/{name}", f"out/{name}")) == 5
