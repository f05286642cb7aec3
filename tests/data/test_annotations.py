"""Faults and oddities in boxes, polygons, masks, segments and ids."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.data.exports import (
    CAR,
    DOG,
    HEIGHT,
    PICTURE,
    RECTANGLES,
    ROAD,
    WIDTH,
    annotation,
    id_map,
    instances,
    open_train,
    panoptic,
    picture,
    polygon,
    rle,
    write,
)
from upsnet.config import DataConfig
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.shapes import MAX_POINTS
from upsnet.errors import InputError

NAN = float("nan")
WITHOUT_DOG = [("car", 80), ("car", 144), ("road", 416)]
BAD_BOXES = [
    [4, 16, 0, 6],
    [8, 16, -4, 6],
    [4, 16, NAN, 6],
    [90, 90, 4, 6],
    [4, 16, 8, 22],
    None,
    [],
    "box",
    [1e400] * 4,
]


@pytest.mark.parametrize("box", BAD_BOXES, ids=str)
@pytest.mark.parametrize("make", [instances, panoptic])
def test_bad_boxes_are_taken_from_the_mask_and_counted(tmp_path, make, box):
    content = make()
    content["annotations"][0].get("segments_info", content["annotations"])[3]["bbox"] = box
    write(tmp_path, content)
    split = open_train(tmp_path)
    assert split.repairs == {"bad_box": 1}
    assert split.segment_table().boxes[3].tolist() == [4, 16, 8, 22]
    config = DataConfig(sizes=HEIGHT, flip=False)
    assert TrainingSamples(split, config, 0).draw(0)[0].target.boxes.tolist() == [list(r[1:]) for r in RECTANGLES[1:]]


@pytest.mark.parametrize(
    "shape",
    [
        polygon(4, 16, 8, 22),
        [[4, 16, 8, 22]],
        [[4, 16, 4, 6]],
        [4, 16, 8, 22],
        [[str(n) for n in polygon(4, 16, 8, 22)]],
        [[4, 16], [8, 16], [8, 22], [4, 22]],
        [[[4, 16], [8, 16], [8, 22], [4, 22]]],
        [polygon(4, 16, 8, 19), polygon(4, 18, 8, 22)],
        rle(4, 16, 8, 22),
        {"size": ["24", "32"], "counts": [112, 6, 18, 6, 18, 6, 18, 6, 578]},
        {"size": [24, 32], "counts": [100, 0, 12, 2, 0, 4, 18, 6, 18, 6, 18, 6, 578, 0]},
    ],
    ids=str,
)
def test_every_spelling_of_a_shape_reads_the_same(tmp_path, shape):
    content = instances()
    content["annotations"][3]["segmentation"] = shape
    write(tmp_path, content)
    split = open_train(tmp_path)
    assert (picture(split), split.repairs) == (PICTURE, {})


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ([[4, 16]], "under three points"),
        ([[1, 1, 2, 9]], "under three points"),
        ([[4, 16, 8, 16, 8, 22, 4]], "odd count"),
        ([[4, 16, 8, NAN, 8, 22]], "not a finite number"),
        ([[4, 16, 8, None, 8, 22]], "not a finite number"),
        ([[4, 16, 8, 10**400, 8, 22]], "not a finite number"),
        ([[4, 16, 8, 1e12, 8, 22]], "far outside"),
        ([[4, 16, 8, -3e9, 8, 22]], "far outside"),
        ([polygon(40, 40, 50, 50)], "less than a pixel"),
        ([polygon(0.1, 0.6, 0.25, 0.9)], "less than a pixel"),
        ("mask", "neither polygons nor"),
        ({"size": [WIDTH, HEIGHT], "counts": [0, 768]}, "`size`"),
        ({"size": [HEIGHT, WIDTH], "counts": [0, 10**6]}, "do not add up"),
        ({"size": [HEIGHT, WIDTH], "counts": [-5, 773]}, "do not add up"),
        ({"size": [HEIGHT, WIDTH], "counts": "ooooooooooooooo"}, "not a COCO string"),
        ({"size": [HEIGHT, WIDTH], "counts": [768]}, "empty mask"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_bad_shapes_are_reported_and_their_boxes_ignored(tmp_path, caplog, shape, reason):
    content = instances()
    content["annotations"][3]["segmentation"] = shape
    file = write(tmp_path, content)
    split = open_train(tmp_path)
    assert picture(split) == [*PICTURE[:2], ("road", 392)]  # the dog's box is void, not road
    assert sum(split.repairs.values()) == 1
    assert f"{file}: annotation 13 of a.jpg" in caplog.text and reason in caplog.text


def test_a_bad_polygon_spares_the_others_of_its_object(tmp_path):
    content = instances()
    content["annotations"][3]["segmentation"].insert(0, [1, 2, 3])
    write(tmp_path, content)
    split = open_train(tmp_path)
    assert (picture(split), split.repairs) == (PICTURE, {"bad_shape": 1})


@pytest.mark.parametrize("points", [[1, 1, 5, 5] * (MAX_POINTS // 2 + 1), [0, 0, 120, 24] * 20_000], ids=len)
def test_polygons_past_the_limits_are_refused(tmp_path, points):
    content = instances()
    content["annotations"][3]["segmentation"] = [points]
    write(tmp_path, content)
    with pytest.raises(InputError, match=r"annotation 13 of a.jpg has a polygon.* over [\d,]+ .*RLE"):
        open_train(tmp_path)


def test_a_file_of_boxes_alone_is_refused_if_boxes_are_ignored(tmp_path):
    content = instances()
    for item in content["annotations"]:
        del item["segmentation"]
    write(tmp_path, content)
    with pytest.raises(InputError, match=r"no usable masks(.|\n)*`data.masks_from_boxes` is null"):
        open_train(tmp_path, masks_from_boxes=None)


def test_overlaps_are_painted_stuff_first_then_large_to_small(tmp_path):
    content = instances()
    shapes = [(DOG, 2, 2, 4, 4), (ROAD, 0, 0, 3, 12), (CAR, 0, 0, 10, 10), (DOG, 5, 5, 6, 6), (CAR, 4, 4, 8, 8)]
    for order in (shapes, shapes[::-1]):
        content["annotations"] = [annotation(n, 1, *shape) for n, shape in enumerate(order)]
        write(tmp_path, content)
        split = open_train(tmp_path)
        assert picture(split) == [("car", 15), ("car", 80), ("dog", 1), ("dog", 4), ("road", 6)]
        assert sorted(item["area"] for item in split.instances(0)) == [1, 4, 16, 100]  # whole, for AP


@pytest.mark.parametrize(
    ("spoil", "kind", "named", "expected"),
    [
        (lambda s: s.append(s[1] | {"id": 5}), "segment_without_pixels", "a.png: segment 5", PICTURE),
        (lambda s: s.pop(), "unlisted_segment", "a.png: segment 70003", [*PICTURE[:2], ("road", 392)]),
        (lambda s: s.append(s[0]), "segment_listed_twice", "segment 70000 of a.jpg", PICTURE),
        (lambda s: s[3].update(category_id=ROAD), "stuff_listed_twice", "segment 70003 of a.jpg", WITHOUT_DOG),
        (lambda s: s[1].update(area=3), "wrong_area", "a.png: segment 70001", PICTURE),
        (lambda s: s.append(s[1] | {"id": 0}), "segment_with_void_id", "a.png: segment 0", PICTURE),
    ],
)
def test_pixels_decide_where_json_and_png_disagree(tmp_path, caplog, spoil, kind, named, expected):
    content = panoptic()
    spoil(content["annotations"][0]["segments_info"])
    write(tmp_path, content)
    split = open_train(tmp_path)
    assert (picture(split), split.repairs) == (expected, {kind: 1})
    assert named in caplog.text


def test_a_segment_may_have_the_id_0(tmp_path):
    content = panoptic()
    content["annotations"][0]["segments_info"].append({"id": 0, "category_id": DOG, "area": 4 * WIDTH})
    write(tmp_path, content)
    assert ("dog", 4 * WIDTH) in picture(open_train(tmp_path))


@pytest.mark.parametrize("form", ["grey", "16-bit", "palette", "alpha"])
def test_label_pngs_of_other_pixel_types(tmp_path, form):
    content, ids = panoptic(), id_map()
    png = write(tmp_path, content).with_suffix("") / "a.png"
    if form in ("palette", "alpha"):
        Image.open(png).convert("P" if form == "palette" else "RGBA", palette=Image.Palette.ADAPTIVE).save(png)
    else:
        shift, dtype = (69_990, np.uint8) if form == "grey" else (40_000, np.uint16)
        for segment in content["annotations"][0]["segments_info"]:
            segment["id"] -= shift
        write(tmp_path, content)
        Image.fromarray(np.where(ids, ids - shift, 0).astype(dtype)).save(png)
    assert picture(open_train(tmp_path)) == PICTURE


def test_a_png_in_another_encoding_is_not_read_as_void(tmp_path):
    write(tmp_path, panoptic(), ids=id_map() * 3)
    with pytest.raises(InputError, match=r"a\.png: holds the id .* 256 G"):
        open_train(tmp_path)


def as_text(value):
    if isinstance(value, dict):
        return {key: as_text(item) for key, item in value.items()}
    return [as_text(item) for item in value] if isinstance(value, list) else str(value)


def without(value, keys):
    if isinstance(value, dict):
        return {key: without(item, keys) for key, item in value.items() if key not in keys}
    return [without(item, keys) for item in value] if isinstance(value, list) else value


def with_image_id(content, id_, in_annotations=None):
    content["images"][0]["id"] = id_
    for item in content["annotations"]:
        item["image_id"] = id_ if in_annotations is None else in_annotations
    return content


@pytest.mark.parametrize(
    "loosen",
    [
        as_text,
        lambda c: json.loads(json.dumps(c), parse_int=float),
        lambda c: without(c, {"iscrowd", "color", "area", "width", "height"}),
        lambda c: with_image_id(c, "street/0a1f"),
        lambda c: with_image_id(c, 0),
        lambda c: with_image_id(c, 7, in_annotations="7"),
        lambda c: c | {"images": [c["images"][0] | {"width": None, "height": 0}]},
        lambda c: c | {"annotations": [item | {"id": 0} for item in c["annotations"]]},
        lambda c: c | {"images": c["images"] * 2},
    ],
)
@pytest.mark.parametrize("make", [instances, panoptic])
def test_loosely_typed_files_read_as_clean_ones(tmp_path, make, loosen):
    content = loosen(make())
    write(tmp_path, content)
    split = open_train(tmp_path)
    assert (picture(split), split.repairs, len(split)) == (PICTURE, {}, 1)
    assert split.info(0).id == content["images"][0]["id"]
    assert split.info(0)[-2:] == (HEIGHT, WIDTH)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_json_as_windows_saves_it(tmp_path, encoding):
    content = instances(["été.jpg"])
    content["categories"][2]["name"] = "chiot à vendre"
    text = json.dumps(content, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    write(tmp_path, content).write_bytes(text.encode(encoding))
    assert ("chiot à vendre", 24) in picture(open_train(tmp_path, encoding="cp1252"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-40], r"not valid JSON.*line 1"),
        (lambda text: "", "not valid JSON"),
        (lambda text: '{"images": ' + "[" * 100_000, "nested far too deeply"),
        (lambda text: text.replace('"images"', '"pictures"'), "has no `images`"),
        (lambda text: text.replace('"id": 2, "file', '"id": 1, "file'), r"the id 1 to a\.jpg and b\.jpg"),
        (lambda text: text.replace('"id": 3, "name', '"id": 2, "name'), "the id 2 to `car` and `dog`"),
        (lambda text: text.replace('"file_name"', '"path"'), "needs an `id` and a `file_name`"),
        (lambda text: text.replace('"iscrowd": 0', '"iscrowd": "maybe"'), "`iscrowd` is 'maybe'"),
    ],
)
def test_ambiguous_files_are_refused_with_the_cause(tmp_path, spoil, message):
    file = write(tmp_path, instances(["a.jpg", "b.jpg"]))
    file.write_text(spoil(file.read_text()))
    with pytest.raises(InputError, match=f"{file}.*{message}"):
        open_train(tmp_path)


def test_annotations_of_unknown_images_and_categories_are_reported(tmp_path):
    content = instances()
    content["annotations"] += [annotation(1, 99, CAR, 0, 0, 3, 3), annotation(2, 1, 99, 0, 0, 3, 3)]
    write(tmp_path, content)
    split = open_train(tmp_path)
    assert (picture(split), split.repairs) == (PICTURE, {"unknown_image": 1, "unknown_category": 1})


def test_hundreds_of_instances_and_classes(tmp_path):
    content = instances()
    content["categories"] = [{"id": n, "name": f"c{n}", "isthing": int(n >= 300)} for n in range(HEIGHT * WIDTH)]
    cells = [(n % WIDTH, n // WIDTH) for n in range(HEIGHT * WIDTH)]
    content["annotations"] = [annotation(n, 1, n, x, y, x + 1, y + 1) for n, (x, y) in enumerate(cells)]
    write(tmp_path, content)
    split = open_train(tmp_path)
    whole = TrainingSamples(split, DataConfig(sizes=HEIGHT, flip=False), 0).draw(0)[0].target
    assert whole.classes[whole.ids].flatten().tolist() == list(range(HEIGHT * WIDTH))
    assert len(whole.boxes) == HEIGHT * WIDTH - 300

    shrunk = TrainingSamples(split, DataConfig(sizes=HEIGHT // 4), 0).draw(0)[0].target  # most objects vanish
    assert shrunk.ids.unique().tolist() == list(range(1, len(shrunk.classes)))
    assert len(shrunk.boxes) and (shrunk.boxes[:, 2:] - shrunk.boxes[:, :2] == 1).all()
