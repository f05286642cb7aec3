"""One small scene, saved in each format as its tools save it."""

import base64
import io

import numpy as np
from PIL import Image

from tests.data.exports import HEIGHT, WIDTH, polygon, save_image, save_json
from upsnet.data.formats.brush import encode_brush
from upsnet.data.formats.voc import voc_color

OBJECTS = [("car", 2, 6, 12, 14), ("car", 16, 8, 28, 20), ("dog", 4, 16, 8, 22)]
PICTURE = [("background", 520), ("car", 80), ("car", 144), ("dog", 24)]
NAMELESS = [("background", 520), ("object", 24), ("object", 80), ("object", 144)]


def save_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))


def painted(values=(1, 2, 3), dtype=np.uint8):
    """A label image with these values on the three objects."""
    image = np.zeros((HEIGHT, WIDTH, *np.shape(values[0])), dtype)
    for value, (_, x1, y1, x2, y2) in zip(values, OBJECTS, strict=False):
        image[y1:y2, x1:x2] = value
    return image


def save_palette(path, values, color=voc_color):
    image = Image.fromarray(values).convert("P")
    image.putpalette([channel for value in range(256) for channel in color(value)])
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def as_base64(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def save_turned(path, orientation):
    """A photo that is bright on the first object once it is upright."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.rot90(painted([(255, 255, 255)]), {3: 2, 6: 1, 8: 3}[orientation])
    save_image(path, np.ascontiguousarray(stored), exif=exif, quality=95)


def is_lined_up(split):
    labelled = split.read(0)
    return labelled.image[labelled.ids == 1].mean() > 200


def notes(split):
    return " ".join(split.notes)


def yolo_line(number, *box):
    return " ".join(map(str, [number, *(np.array(polygon(*box)) / ([WIDTH, HEIGHT] * 4)).tolist()]))


YOLO_TEXT = "".join(yolo_line(int(name == "dog"), *box) + "\n" for name, *box in OBJECTS)


def write_yolo(root, stems=("a",), images="images/train", labels="labels/train", config="train: images/train"):
    for stem in stems:
        save_image(root / images / f"{stem}.jpg")
        save_text(root / labels / f"{stem}.txt", YOLO_TEXT)
    if config is not None:
        save_text(root / "data.yaml", f"{config}\nnames: [car, dog]\n")


def shape(label, *box, **fields):
    points = np.reshape(polygon(*box), (4, 2)).tolist() if box else None
    return {"label": label, "points": points, "group_id": None, "shape_type": "polygon", "flags": {}} | fields


def labelme_document(name="a.jpg", shapes=None, **fields):
    shapes = [shape(*thing) for thing in OBJECTS] if shapes is None else shapes
    document = {"version": "5.8.0", "flags": {}, "shapes": shapes, "imagePath": name, "imageData": None}
    return document | {"imageHeight": HEIGHT, "imageWidth": WIDTH} | fields


def write_labelme(root, stems=("a",), shapes=None):
    for stem in stems:
        save_image(root / f"{stem}.jpg")
        save_json(root / f"{stem}.json", labelme_document(f"{stem}.jpg", shapes))


def result(kind, label, id_=None, **value):
    fields = {"from_name": "label", "to_name": "image", "original_width": WIDTH, "original_height": HEIGHT}
    return {"id": id_, "type": kind, "value": value | ({kind: [label]} if label else {})} | fields


def percent(*box):
    return (np.reshape(polygon(*box), (4, 2)) * 100 / [WIDTH, HEIGHT]).tolist()


def task(address="/data/local-files/?d=images/a.jpg", results=None, **fields):
    if results is None:
        results = [result("polygonlabels", name, f"r{box}", points=percent(*box)) for name, *box in OBJECTS[:2]]
        results.append(result("brushlabels", "dog", "brush", format="rle", rle=encode_brush(painted([0, 0, 1]))))
    return {"annotations": [{"result": results, "was_cancelled": False}], "data": {"image": address}} | fields


def write_label_studio(root, stems=("a",), tasks=None):
    for stem in stems:
        save_image(root / "images" / f"{stem}.jpg")
    tasks = tasks or [task(f"/data/local-files/?d=images/{stem}.jpg") for stem in stems]
    save_json(root / "project-1-at-2025-01-01-10-00-0a1b2c3d.json", tasks)


def write_voc(root, stems=("a",), classes=None, objects=None):
    for stem in stems:
        save_image(root / "JPEGImages" / f"{stem}.jpg")
        save_palette(root / "SegmentationClass" / f"{stem}.png", painted([7, 7, 12]) if classes is None else classes)
        save_palette(root / "SegmentationObject" / f"{stem}.png", painted() if objects is None else objects)


def write_label_images(root, stems=("a",), values=None):
    for stem in stems:
        save_image(root / "images" / f"{stem}.jpg")
        save_image(root / "masks" / f"{stem}.png", painted() if values is None else values)


VISTAS_CLASSES = [("car", True, True), ("dog", True, True), ("road", False, True), ("void--unlabeled", False, False)]
VISTAS_PICTURE = [("car", 80), ("car", 144), ("dog", 24), ("road", 392)]


def vistas_document(stems):
    """The top four rows are of the class that is not scored."""
    boxes = [box for _, *box in OBJECTS] + [(0, 4, WIDTH, HEIGHT), (0, 0, WIDTH, 4)]
    segments = [
        {"id": id_, "category_id": category, "bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": 0}
        for id_, (category, (x1, y1, x2, y2)) in enumerate(zip([1, 1, 2, 3, 4], boxes, strict=True), 1)
    ]
    return {
        "annotations": [{"image_id": s, "file_name": f"{s}.png", "segments_info": segments} for s in stems],
        "categories": [{"id": i, "name": c[0], "isthing": int(c[1])} for i, c in enumerate(VISTAS_CLASSES, 1)],
        "images": [{"id": s, "file_name": f"{s}.jpg", "height": HEIGHT, "width": WIDTH} for s in stems],
    }


def write_mapillary(root, stems=("a",), split="training", version="v2.0", panoptic=True):
    labels = [{"name": n, "readable": n.title(), "instances": i, "evaluate": e} for n, i, e in VISTAS_CLASSES]
    save_json(root / (f"config_{version}.json" if version else "config.json"), {"labels": labels})
    ids = np.where(painted(), painted(), 4)
    ids[:4] = 5
    for stem in stems:
        save_image(root / split / "images" / f"{stem}.jpg")
        instances = np.array([0, 0, 1, 256, 512, 768], np.uint16)[ids]
        save_image(root / split / version / "instances" / f"{stem}.png", instances)
        if panoptic:
            save_image(root / split / version / "panoptic" / f"{stem}.png", np.dstack([ids, 0 * ids, 0 * ids]))
    if panoptic:
        save_json(root / split / version / "panoptic" / "panoptic_2020.json", vistas_document(stems))


# Each format's writer, and the picture that it reads back as.
FORMATS = {
    "mapillary": (write_mapillary, VISTAS_PICTURE),
    "labelme": (write_labelme, PICTURE),
    "label-studio": (write_label_studio, PICTURE),
    "voc": (write_voc, PICTURE),
    "yolo": (write_yolo, PICTURE),
    "label-images": (write_label_images, NAMELESS),
}
