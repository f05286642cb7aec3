"""Labels that are easily read wrongly without any error: turned, hidden, ignored, missing or oddly written."""

import numpy as np
import pytest
from PIL import Image

from tests.data.exports import (
    CAR,
    DOG,
    HEIGHT,
    PICTURE,
    WIDTH,
    annotation,
    id_map,
    instances,
    names,
    open_train,
    panoptic,
    picture,
    rle,
    save_image,
    save_json,
    write,
)
from upsnet.config import DataConfig
from upsnet.data.opening import open_training, open_validation
from upsnet.errors import InputError
from upsnet.io.images import encode_ids
from upsnet.structures.categories import VOID

LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
DOG_IGNORED = [("car", 80), ("car", 144), ("road", 392)]
UPRIGHT = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270"}
UPRIGHT |= {7: "TRANSVERSE", 8: "ROTATE_90"}


def turned_photos(root, orientations, frame, size=(WIDTH, HEIGHT), **extra):
    """Photos of one bright object, labelled upright, as stored, or as Label Studio exports it."""
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "pebble"}], **extra}
    for n, orientation in enumerate(orientations):
        stored = Image.new("L", size)
        stored.paste(255, (2, 3, 12, 9))
        exif = Image.Exif()
        exif[0x0112] = orientation
        root.mkdir(exist_ok=True)
        stored.save(root / f"{n}.png", exif=exif)
        seen = stored if frame == "stored" else stored.transpose(Image.Transpose[UPRIGHT[orientation]])
        width, height = size if frame == "label studio" else seen.size
        box = np.array(seen.getbbox()) / np.tile(seen.size, 2) * [width, height, width, height]
        content["images"].append({"id": n, "file_name": f"{n}.png", "height": height, "width": width})
        content["annotations"].append(annotation(n, n, 1, *box.tolist()))
    save_json(root / "result.json", content)


def misses(split):
    samples = [split.read(i) for i in range(len(split))]
    return [i for i, sample in enumerate(samples) if not np.array_equal(sample.ids == 1, sample.image[..., 0] > 0)]


@pytest.mark.parametrize("frame", ["upright", "stored", "label studio"])
def test_labels_line_up_under_every_exif_orientation(tmp_path, frame):
    turned_photos(tmp_path, range(2, 9), frame, info={"contributor": frame.title()})
    split = open_train(tmp_path)
    assert (len(split), misses(split), split.repairs) == (7, [], {})
    assert any("`data.label_frame" in note for note in split.notes) == (frame != "label studio")


@pytest.mark.parametrize(
    ("orientations", "frame", "size", "setting"),
    [
        ([3], "stored", (32, 24), "stored"),
        ([6, 8], "stored", (24, 24), "stored"),
        ([6], "label studio", (32, 24), "upright"),
    ],
)
def test_where_sizes_cannot_tell_the_frame_the_named_setting_does(tmp_path, orientations, frame, size, setting):
    turned_photos(tmp_path, orientations, frame, size)
    guessed = open_train(tmp_path)
    assert misses(guessed) and f"`data.label_frame={setting}`" in guessed.notes[0]
    told = open_train(tmp_path, label_frame=setting)
    assert not misses(told) and told.identity != guessed.identity


@pytest.mark.parametrize("name", ["background", "Background", "BACKGROUND", "_Background_", "__background__"])
def test_an_unused_background_category_in_any_case_changes_nothing(tmp_path, name):
    content = instances()
    content["categories"] = [
        {"id": 0, "name": name},
        *({"id": c["id"], "name": c["name"]} for c in content["categories"]),
    ]
    write(tmp_path, content)
    assert picture(open_train(tmp_path)) == [("background", 4 * WIDTH), *PICTURE]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (annotation(1, 1, DOG, 4, 16, 8, 22), "is drawn twice"),
        (annotation(1, 1, DOG, 4, 16, 8, 22) | {"segmentation": rle(4, 16, 8, 22)}, "wholly covered"),
        (annotation(1, 1, CAR, 4, 16, 8, 22), "very shape of another class"),
        (annotation(1, 1, DOG, 3, 8, 9, 12) | {"segmentation": [[3, 8, 9, 12, 3, 8]]}, "thinner than a pixel"),
    ],
)
def test_objects_that_painting_loses_are_reported_and_in_no_truth(tmp_path, caplog, extra, cause):
    content = instances()
    content["annotations"].insert(0, extra)
    write(tmp_path, content)
    split = open_train(tmp_path)
    assert (picture(split), split.repairs) == (PICTURE, {"hidden_object": 1}) and cause in caplog.text
    assert len(split.instances(0)) == split.segment_table().is_object.sum() == 3


def test_the_pixels_along_a_thin_object_are_ignored(tmp_path):
    content = instances()
    content["annotations"].append(annotation(1, 1, DOG, 14, 1, 15, 22) | {"segmentation": [[14, 1, 14.2, 22, 14, 22]]})
    write(tmp_path, content)
    ids = open_train(tmp_path, background=True).read(0).ids
    assert not ids[1:22, 14].any() and ids[:, :12].all() and ids[:, 17:].all()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        {"segmentation": []},
        {"segmentation": None},
        {"ignore": 1},
        {"ignore": "true", "segmentation": rle(4, 16, 8, 22)},
        {"segmentation": [[4, 16, 8, 22, 5]], "bbox": None},
        {"category_id": 99},
    ],
    ids=str,
)
def test_objects_that_cannot_be_learnt_are_ignored_in_training_and_scoring(tmp_path, change, background):
    content = instances()
    content["annotations"][3] |= change
    write(tmp_path, content)
    split = open_train(tmp_path, background=background, masks_from_boxes=None)
    assert picture(split) == [("background", 4 * WIDTH)] * background + DOG_IGNORED
    crowds = [
        (split.categories[item["category_id"]].name, item["area"]) for item in split.instances(0) if item["iscrowd"]
    ]
    assert crowds == [("car", 24)] * ("category_id" in change) + [("dog", 24)]
    assert split.segment_table().is_object.sum() == 2
    marked = split.read(0, mark_ignored=True)
    assert (marked.classes[-1], marked.crowd[-1], (marked.ids == len(marked.classes)).sum()) == (VOID, True, 24)
    assert split.unlabelled_fraction == (0 if background else 4 / HEIGHT)


def test_ignore_on_a_panoptic_segment_and_on_a_crowd(tmp_path):
    content = panoptic()
    content["annotations"][0]["segments_info"][3]["ignore"] = 1
    content["annotations"][0]["segments_info"][1] |= {"ignore": 1, "iscrowd": 1}
    write(tmp_path, content)
    assert picture(open_train(tmp_path, crowds_as_objects=False)) == [("car", 144), ("car crowd", 80), ("road", 392)]


@pytest.mark.parametrize(("in_train", "in_val", "are_crowds"), [(1, 2, False), (2, 1, False), (1, 1, True)])
def test_one_rule_for_crowds_holds_for_all_splits(tmp_path, in_train, in_val, are_crowds):
    for split, count in (("train", in_train), ("val", in_val)):
        content = instances()
        for item in content["annotations"][1 : 1 + count]:
            item["iscrowd"] = 1
        write(tmp_path, content, split)
    train, val = open_training(DataConfig(root=tmp_path))
    alone = open_validation(DataConfig(root=tmp_path), train.categories)
    assert [split.read(0).crowd.any() for split in (train, val, alone)] == [are_crowds] * 3
    assert alone.identity == val.identity and sum("`data.crowds_as_objects" in note for note in train.notes) == 2


def test_a_crowd_of_stuff_keeps_its_flag_unless_the_flag_cannot_be_meant(tmp_path):
    content = panoptic()
    content["annotations"][0]["segments_info"][0]["iscrowd"] = 1
    write(tmp_path, content)
    split = open_train(tmp_path)
    assert picture(split)[-1] == ("road crowd", 392) and "segments of stuff (road)" in split.notes[0]
    assert picture(open_train(tmp_path, crowds_as_objects=True)) == PICTURE
    write(tmp_path, content | {"categories": [c | {"isthing": None} for c in content["categories"]]})
    assert picture(open_train(tmp_path, stuff="road")) == PICTURE


@pytest.mark.parametrize("spelling", ["a.jpg", "./a.jpg", "train\\A.JPG"])
def test_one_file_under_two_ids_is_reported(tmp_path, spelling):
    write(tmp_path, instances(["a.jpg", spelling]), files=["a.jpg"])
    split = open_train(tmp_path)
    assert split.repairs.keys() & {"image_listed_twice", "unreadable_image"} and sum(split.repairs.values()) == 1


@pytest.mark.parametrize("words", [("trainingset", "validationset"), ("TrainSet", "ValSet"), ("train_data", "valdata")])
def test_other_names_of_splits(tmp_path, words):
    for count, name in enumerate([*words, "testset"], 1):
        write(tmp_path, instances(names(count)), name)
    assert [len(split) for split in open_training(DataConfig(root=tmp_path))] == [1, 2]


@pytest.mark.parametrize("box_too", [False, True])
def test_coordinates_in_fractions_of_the_image(tmp_path, box_too):
    content = instances()
    for item in content["annotations"]:
        item["segmentation"] = [(np.reshape(item["segmentation"], (-1, 2)) / [WIDTH, HEIGHT]).ravel().tolist()]
        item["bbox"] = (np.array(item["bbox"]) / ([WIDTH, HEIGHT] * 2 if box_too else 1)).tolist()
    write(tmp_path, content)
    split = open_train(tmp_path)
    assert (picture(split), split.repairs) == (PICTURE, {}) and "fractions" in split.notes[0]


@pytest.mark.parametrize(
    "shape",
    [
        [rle(4, 16, 8, 19), rle(4, 18, 8, 22)],
        {"size": [24, 32], "counts": [112, 6, 18, 6, 18, 6, 18, 6]},
        rle(4, 16, 8, 22) | {"counts": str(rle(4, 16, 8, 22)["counts"].encode())},
    ],
    ids=["list of masks", "no last run", "str of bytes"],
)
def test_looser_forms_of_masks(tmp_path, shape):
    content = instances()
    content["annotations"][3]["segmentation"] = shape
    write(tmp_path, content)
    split = open_train(tmp_path)
    assert (picture(split), split.repairs) == (PICTURE, {})


@pytest.mark.parametrize("name", ["a.png", "a", "photos/a.jpeg", "0a1b2c3d-a.jpg"])
def test_a_name_that_fits_one_file_alone_is_read(tmp_path, name):
    write(tmp_path, instances([name]), files=["a.jpg"])
    split = open_train(tmp_path)
    assert split.info(0).path == tmp_path / "train/a.jpg"
    assert split.repairs == ({} if name == "a" else {"other_file_name": 1})


def test_a_lookalike_is_not_taken_from_its_owner_or_among_several(tmp_path):
    write(tmp_path, instances(["a.png", "a.jpg", "b"]), files=["a.jpg", "b.jpg", "b.png"])
    split = open_train(tmp_path, max_unreadable=1)
    assert (len(split), split.info(0).file_name) == (1, "a.jpg")


@pytest.mark.parametrize(
    ("image", "label"),
    [("train/a.jpg", "train/a.png"), ("train/a.jpg", "masks/a.png"), ("train/a.png", "gt/train/a.png")],
)
def test_label_pngs_in_any_folder(tmp_path, image, label):
    save_json(tmp_path / "annotations/panoptic_train.json", panoptic([image.removeprefix("train/")]))
    save_image(tmp_path / image)
    for path, ids in [(label, id_map()), *[("gt/val/a.png", id_map() * 0)] * label.startswith("gt")]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(encode_ids(ids))
    split = open_train(tmp_path)
    assert (split.info(0).path, picture(split)) == (tmp_path / image, PICTURE)
    (tmp_path / image).unlink()
    with pytest.raises(InputError):  # and the label is not taken for the image
        open_train(tmp_path)


@pytest.mark.parametrize("file", ["train/a.jpg", "annotations/panoptic_train.json", "annotations/panoptic_train/a.png"])
def test_git_lfs_pointers_are_named(tmp_path, file):
    write(tmp_path, panoptic())
    (tmp_path / file).write_text(LFS)
    with pytest.raises(InputError, match=rf"{file}: is a Git LFS pointer.*git lfs pull"):
        open_train(tmp_path)


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("annotations.xml", "<annotations><version>1.1</version></annotations>", "CVAT's XML"),
        ("ds/ann/a.jpg.json", '{"objects": [{"classTitle": "car"}]}', "Supervisely"),
        ("via.json", '{"a.jpg1": {"regions": [{"shape_attributes": {}}]}}', "VGG Image Annotator"),
        ("export.zip", "PK", "Unpack it"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, file, text, cause):
    save_image(tmp_path / "images/a.jpg")
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(text)
    with pytest.raises(InputError, match=f"found no labels.*{file}.*{cause}"):
        open_train(tmp_path)


@pytest.mark.parametrize(
    ("folder", "images"),
    [
        ("exif_180_stored_frame", 4),
        ("labelstudio_exif_polygons", 4),
        ("unused_Background_category", 4),
        ("duplicate_polygons", 4),
        ("box_only_objects_become_background", 4),
        ("ignore_flag", 4),
        ("crowd_rule_differs_by_split", 5),
        ("cvat_cityscapes_same_name_in_two_folders", 6),
        ("cvat_cityscapes_empty_images", 8),
        ("cityscapes_own_classes_in_meta_file", 4),
    ],
)
def test_bright_pixels_are_objects_or_void_and_dark_ones_are_stuff(assets, folder, images):
    split = open_train(assets / "data/faults" / folder)
    assert len(split) == images
    for sample in map(split.read, range(images)):
        is_stuff = np.append(False, sample.classes < split.categories.num_stuff)[sample.ids]
        assert np.mean(is_stuff == (sample.image.max(axis=2) > 110)) < 0.002 and not sample.crowd.any()


@pytest.mark.parametrize("space", ["\u00a0", "\u202f", "  "])
def test_other_spaces_in_the_names_of_files_and_classes(tmp_path, space):
    content = instances([f"at 9{space}AM.jpg"])
    content["categories"][0]["name"] = f"dirt{space}road"
    write(tmp_path, content, files=["at 9 AM.jpg"])
    assert picture(open_train(tmp_path, stuff="dirt road"))[2] == (f"dirt{space}road", 392)
