"""Objects that have only a box: reading them, making their masks, and writing those out."""

import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask

from tests.data.boxes import use_stand_in, without_masks
from tests.data.exports import HEIGHT, ROAD, WIDTH, instances, names, open_train, picture, rle, save_image, write
from tests.data.formats import samples
from tests.data.formats.samples import OBJECTS, result, save_text, shape, task
from upsnet.commands.check_data import check_data
from upsnet.config import DataConfig
from upsnet.data import made_masks, sam, shapes
from upsnet.data.made_masks import account, with_made_masks
from upsnet.data.opening import open_training, open_validation
from upsnet.errors import InputError

CPU = torch.device("cpu")


def is_thing(annotation):
    return annotation["category_id"] != ROAD


def write_coco(root, stems="a", split="train", scale=(1, 1)):
    content = instances([f"{stem}.jpg" for stem in stems])
    content["annotations"] = [
        each | {"segmentation": [], "bbox": (each["bbox"] / np.tile(scale, 2)).tolist()}
        for each in filter(is_thing, content["annotations"])
    ]
    write(root, content | {"categories": content["categories"][1:]}, split)


def write_yolo(root, stems="a"):
    samples.write_yolo(root, stems)
    lines = [
        f"{int(name == 'dog')} {(a + c) / 2 / WIDTH} {(b + d) / 2 / HEIGHT} {(c - a) / WIDTH} {(d - b) / HEIGHT}\n"
        for name, a, b, c, d in OBJECTS
    ]
    for stem in stems:
        save_text(root / f"labels/train/{stem}.txt", "".join(lines))


def voc_object(name, x1, y1, x2, y2, more=""):
    box = f"<xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax> {y2}.0 </ymax>"
    return f"<object><name>{name}</name>{more}<bndbox>{box}</bndbox></object>"


def write_voc(root, stems="a", images="JPEGImages", labels="Annotations", objects=None):
    objects = "".join(voc_object(*each) for each in OBJECTS) if objects is None else objects
    for stem in stems:
        save_image(root / images / f"{stem}.jpg")
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        save_text(root / labels / f"{stem}.xml", f'<?xml version="1.0"?>\n<annotation>{size}{objects}</annotation>')


def write_label_studio(root, stems="a"):
    def rectangle(name, x1, y1, x2, y2):
        x, y, width, height = np.array([x1, y1, x2 - x1, y2 - y1]) * 100 / [WIDTH, HEIGHT, WIDTH, HEIGHT]
        return result("rectanglelabels", name, f"r{x1}", x=x, y=y, width=width, height=height)

    results = [rectangle(*each) for each in OBJECTS]
    samples.write_label_studio(root, stems, [task(f"images/{stem}.jpg", results) for stem in stems])


def write_labelme(root, stems="a"):
    drawn = [shape(name, points=[[x2, y2], [x1, y1]], shape_type="rectangle") for name, x1, y1, x2, y2 in OBJECTS]
    samples.write_labelme(root, stems, drawn)


WRITERS = {
    "coco": write_coco,
    "coco in fractions": lambda root, stems: write_coco(root, stems, scale=(WIDTH, HEIGHT)),
    "yolo": write_yolo,
    "voc": write_voc,
    "voc beside the images": lambda root, stems: write_voc(root, stems, "train", "train"),
    "label-studio": write_label_studio,
    "labelme": write_labelme,
}


def boxes(split):
    table = split.segment_table()
    rows = zip(table.classes[table.image == 0], table.boxes.round(3)[table.image == 0].tolist(), strict=True)
    return [(split.categories[class_].name, *box) for class_, box in rows]


def filled(split, **options):
    return with_made_masks([split], DataConfig(), CPU, **options)[0]


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_of_boxes_gives_masks(tmp_path, monkeypatch, name):
    WRITERS[name](tmp_path, "ab")
    train = open_train(tmp_path)
    assert (len(train), boxes(train), train.repairs, train.has_only_boxes) == (2, OBJECTS, {}, True)
    assert picture(train) == [("background", 520)]  # no rectangle is ever taken for a mask
    use_stand_in(monkeypatch)
    made = pickle.loads(pickle.dumps(filled(train)))
    labels, areas = zip(*picture(made)[1:], strict=True)
    assert labels == ("car", "car", "dog") and areas == pytest.approx(np.array([80, 144, 24]) * np.pi / 4, abs=4)
    assert made.identity == train.identity and not made.boxed_classes and not made.read(0).boxed
    assert "6 of the 6 segments" in account(made, DataConfig()) and account(train, DataConfig()) is None


def test_labelme_rectangles_are_filled_as_before_if_boxes_are_ignored(tmp_path):
    write_labelme(tmp_path)
    assert picture(open_train(tmp_path, masks_from_boxes=None)) == samples.PICTURE


def test_the_details_of_voc(tmp_path):
    part = voc_object("head", 3, 7, 5, 9).replace("object>", "part>")
    outline = "<polygon><x1>4</x1><y1>16</y1><x2>8</x2><y2>16</y2><x3>8</x3><y3>22</y3><x4>4</x4><y4>22</y4></polygon>"
    extras = part, "<difficult>1</difficult>", outline
    objects = "".join(voc_object(*each, more) for each, more in zip(OBJECTS, extras, strict=True))
    write_voc(tmp_path, "abcdef", objects=objects)
    save_text(tmp_path / "Annotations/b.xml", "<annotation><object>")
    save_text(tmp_path / "Annotations/c.xml", "<annotation><object><name>car</name></object></annotation>")
    (tmp_path / "Annotations/d.xml").unlink()
    for name, lines in {"train": "a\nb\nc\nd\ne", "val": "f", "trainval": "a\nf", "car_val": "f  1"}.items():
        save_text(tmp_path / f"ImageSets/Main/{name}.txt", lines)
    train, val = open_training(DataConfig(root=tmp_path, max_unreadable=0.5))
    assert [[split.info(i).path.stem for i in range(len(split))] for split in (train, val)] == [["a", "e"], ["f"]]
    assert boxes(train) == [OBJECTS[0], OBJECTS[2]] and picture(train) == [("background", 520), ("dog", 24)]
    faults = " ".join(problem.message for problem in train.parts[0].index.problems())
    assert "b.xml: is not valid XML" in faults and "c.xml: object 1 needs a `bndbox`" in faults


def test_boxes_that_are_no_objects(tmp_path):
    content = instances()
    car = content["annotations"][1] | {"segmentation": []}
    odd = [{"bbox": [40, 40, 5, 5]}, {"bbox": [20, 0, 5, 3], "iscrowd": 1}, {"bbox": [27, 0, 9, 3]}]
    content["annotations"] += [car, *(car | each for each in odd), car | odd[2]]
    write(tmp_path, content)
    train = open_train(tmp_path)
    assert boxes(train)[4:] == [("car", 27, 0, 32, 3)] and train.repairs == {"no_mask": 1}


def test_splits_and_batches_may_differ_in_having_masks(tmp_path):
    write_voc(tmp_path, "ab", "train", "train")
    samples.write_labelme(tmp_path / "val", "c")
    train, val = open_training(DataConfig(root=tmp_path))
    assert (train.num_boxes(), val.num_boxes(), picture(val)) == (6, 0, samples.PICTURE)


def test_masks_win_over_the_boxes_of_the_same_images(tmp_path):
    write_voc(tmp_path / "voc", "abc")
    samples.write_voc(tmp_path / "voc", "a")
    assert open_train(tmp_path / "voc").paths() == [str(tmp_path / "voc/JPEGImages/a.jpg")]
    assert len(open_train(tmp_path / "voc", format="voc-boxes")) == 3
    write_voc(tmp_path / "boxes", "ab")
    samples.write_labelme(tmp_path / "masks", "a")
    (tmp_path / "masks/a.jpg").write_bytes((tmp_path / "boxes/JPEGImages/a.jpg").read_bytes())
    train = open_train([tmp_path / "boxes", tmp_path / "masks"])
    assert (len(train), train.num_boxes(), picture(train, 1)) == (2, 3, samples.PICTURE)


def test_a_mask_that_does_not_fill_its_box_is_ignored(tmp_path, monkeypatch):
    write_coco(tmp_path)
    use_stand_in(monkeypatch, rejects=lambda box: box[1] > 300)  # the dog's
    made = filled(open_train(tmp_path))
    labelled = made.read(0, mark_ignored=True)
    assert [name for name, _ in picture(made)] == ["background", "car", "car"]
    assert (labelled.ids[16:22, 4:8] == len(labelled.classes)).all() and labelled.crowd[-1]
    assert "another 1 boxes fail" in account(made, DataConfig())


def test_masks_are_made_once_even_if_interrupted(tmp_path, monkeypatch):
    write_coco(tmp_path / "data", "abcd")

    def interrupts(_):
        if len(seen) == 3:
            raise KeyboardInterrupt

    seen, train, cache = use_stand_in(monkeypatch, interrupts), open_train(tmp_path / "data"), tmp_path / "cache"
    with pytest.raises(KeyboardInterrupt):
        filled(train, cache=cache)
    first = filled(train, cache=cache)
    assert len(seen) == 5 and filled(first, cache=cache).parts[0].index.path == first.parts[0].index.path
    next(cache.glob("masks/*/*")).write_bytes(b"damaged")
    assert filled(train, cache=cache).parts[0].index.path == first.parts[0].index.path and len(seen) == 6
    save_image(tmp_path / "data/train/a.jpg", np.zeros((HEIGHT, WIDTH, 3), np.uint8))
    filled(open_train(tmp_path / "data"), cache=cache)
    assert len(seen) == 7


def test_ranks_on_several_hosts_share_the_work(tmp_path, monkeypatch):
    write_coco(tmp_path / "data", "abcde")
    seen, train = use_stand_in(monkeypatch), open_train(tmp_path / "data")
    barrier, values = threading.Barrier(3), [None] * 3

    def run(rank):
        def allgather(value):
            values[rank] = value
            barrier.wait(300)
            gathered = list(values)
            barrier.wait(300)
            return gathered

        return filled(
            train, cluster=SimpleNamespace(rank=rank, size=3, allgather=allgather), cache=tmp_path / str(rank)
        )

    with ThreadPoolExecutor(3) as pool:
        results = [*pool.map(run, range(3)), filled(train, cache=tmp_path / "2")]
    assert len(seen) == 5
    results.append(filled(train, cache=tmp_path / "alone"))
    assert len({split.parts[0].index.path.read_bytes() for split in results}) == 1 and not results[0].num_boxes()


def test_without_transformers_only_stray_boxes_are_passed_over(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(made_masks, "find_spec", lambda _: None)
    file = write(tmp_path, instances(names(3)))
    without_masks(file, lambda annotation: annotation["id"] == 13)
    assert filled(open_train(tmp_path)).num_boxes() == 1 and "They are ignored" in caplog.text
    without_masks(file, lambda annotation: annotation["id"] == 23)
    with pytest.raises(InputError, match=r"2 objects.*pip install.*data.masks_from_boxes=null"):
        filled(open_train(tmp_path))
    assert check_data([tmp_path], ["data.holdout=0"], True, tmp_path / "sheet.png") == 1


def test_written_masks_are_labels_only_once_they_are_changed(tmp_path, monkeypatch, capsys):
    for split, stems in ("train", "ab"), ("val", "c"):
        without_masks(write(tmp_path / "data", instances([f"{s}.jpg" for s in stems]), split), is_thing)
    use_stand_in(monkeypatch)

    def check(folder):
        return check_data([tmp_path / "data"], [], True, tmp_path / "sheet.png", masks=folder)

    out = tmp_path / "out"
    assert check(out) == 0
    findings = json.loads(capsys.readouterr().out)
    assert (findings["model_made"]["masks"], findings["splits"]["train"]["boxes"]) == (9, 6)
    original, written = (open_validation(DataConfig(root=root), None) for root in (tmp_path / "data", out))
    assert written.has_only_boxes and (boxes(written), picture(written)) == (boxes(original), picture(original))

    content = json.loads((file := out / "annotations/instances_val.json").read_text())
    dog = content["annotations"][3]
    assert 16 <= coco_mask.area(dog["segmentation"]) < 24
    dog["segmentation"] = rle(4, 16, 8, 22)
    file.write_text(json.dumps(content))
    assert ("dog", 24) in picture(open_validation(DataConfig(root=out), None))
    for folder, fault in (out, "may hold corrections"), (tmp_path / "data/masks", "lies in the data set"):
        with pytest.raises(InputError, match=fault):
            check(folder)


@pytest.mark.parametrize("size", [(9, 7), (256, 256), (520, 696), (40, 9000), (6000, 4000)], ids=str)
def test_views_show_each_box_once_whole_and_large(size):
    rng, sides = np.random.default_rng(0), np.array(size[::-1])
    extents = sides * 10 ** rng.uniform(-3, 0, (300, 2))
    corners = rng.uniform(0, sides - extents)
    given, taken = np.hstack([corners, corners + extents]), []
    for view, members in sam.views(given, *size):
        assert (given[members, :2] >= view[:2]).all() and (given[members, 2:] <= view[2:]).all()
        assert min(view) >= 0 and (view[2:] <= sides).all()
        longest = max(np.subtract(view[2:], view[:2]))
        assert longest <= 512 or (extents[members].max(1) * sam.SIDE / longest >= 19.9).all()
        taken += members.tolist()
    assert sorted(taken) == list(range(300))


def overlap(packed, wanted):
    found = shapes.paint([packed], None, *wanted.shape) > 0
    return (found & wanted).sum() / (found | wanted).sum()


def test_masks_land_on_their_objects_in_a_large_image(monkeypatch):
    seen, given = use_stand_in(monkeypatch), np.array([[100, 50, 1500, 900], [1900, 940, 1940, 970], [7, 9, 37, 49]])
    y, x = np.mgrid[:1000, :2000] + 0.5
    for packed, (x1, y1, x2, y2) in zip(sam.Sam()(np.zeros((1000, 2000, 3), np.uint8), given), given, strict=True):
        assert overlap(packed, np.hypot((2 * x - x1 - x2) / (x2 - x1), (2 * y - y1 - y2) / (y2 - y1)) < 1) > 0.95
    assert len(seen) == 3


@pytest.mark.slow
def test_the_real_model_outlines_objects(tmp_path):
    pytest.importorskip("transformers")
    y, x = np.mgrid[:300, :400] + 0.5
    wanted = [np.hypot(x - 100, y - 120) < 60, abs(x - 290) + abs(y - 190) < 70]
    image = np.random.default_rng(0).integers(20, 50, (300, 400, 3), np.uint8)
    image[wanted[0]], image[wanted[1]] = (220, 60, 40), (70, 200, 230)
    found = sam.Sam(DataConfig().masks_from_boxes, CPU)(image, np.array([[40, 60, 160, 180], [220, 120, 360, 260]]))
    assert min(map(overlap, found, wanted)) > 0.9
    with pytest.raises(InputError, match="SAM 2"):
        sam.Sam(str(tmp_path), CPU)
