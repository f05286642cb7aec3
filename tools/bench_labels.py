"""Train `small` on fewer or cheaper labels, made from a fully labelled data set, and score it on the full ones.

    python tools/bench_labels.py ROOT all boxes third random:10 suggested:10 --output OUT train.steps=200

all           the labels as they are
boxes         each thing's box, without its mask
third         a random third of the things, with `data.partial=true`
random:N      N images at random
suggested:N   the N images that `upsnet suggest` chooses
unlabelled:N  the images of `random:N`, and the others as `data.unlabelled`; give a `train.teacher`

A seed chooses the labels and seeds the run. Runs that OUT holds already are not repeated.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

import upsnet
from upsnet.config import DataConfig, load_config
from upsnet.data.classes import is_background
from upsnet.data.opening import open_training
from upsnet.data.split import Split
from upsnet.evaluation.average_precision import labelled_instances
from upsnet.inference.suggestion import suggest

Images = list[tuple[Split, int]]
FIGURES = ("pq", "pq_things", "mask_ap")


def annotations(split: Split, i: int) -> list[dict[str, Any]]:
    """Return an image's stuff, and then its things' whole masks, as COCO annotations."""
    truth, stuff = split.read(i), []
    for id_, class_ in enumerate(truth.classes.tolist(), 1):
        if not (split.categories[class_].isthing or is_background(split.categories[class_].name)):
            stuff.append({"category_id": class_, "segmentation": coco_mask.encode(np.asfortranarray(truth.ids == id_))})
    return stuff + (split.instances(i) or labelled_instances(truth, split.categories))


def link_images(folder: Path, images: Images) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    links = [folder / split.info(i).path.name for split, i in images]
    for link, (split, i) in zip(links, images, strict=True):
        if not link.exists():
            link.symlink_to(split.info(i).path.resolve())
    return links


def write_split(root: Path, name: str, images: Images, kind: str = "all", seed: int = 0) -> None:
    """Write the images' labels as COCO, with only `boxes` or only a `third` of the things if `kind` says so."""
    categories, random = images[0][0].categories, np.random.default_rng(seed)
    listed = [{"id": n + 1, "name": c.name, "isthing": int(c.isthing)} for n, c in enumerate(categories)]
    files, labels = list[dict[str, Any]](), list[dict[str, Any]]()
    for number, (link, (split, i)) in enumerate(zip(link_images(root / name, images), images, strict=True)):
        files.append(
            {"id": number, "file_name": link.name, "height": split.info(i).height, "width": split.info(i).width}
        )
        for each in annotations(split, i):
            mask, is_thing = each["segmentation"], categories[each["category_id"]].isthing
            label = {"id": len(labels) + 1, "image_id": number, "category_id": each["category_id"] + 1}
            label |= {"bbox": coco_mask.toBbox(mask).tolist(), "iscrowd": each.get("iscrowd", 0)}
            if not (is_thing and kind == "boxes"):
                label["segmentation"] = mask
            if not (is_thing and kind == "third") or random.random() < 1 / 3:
                labels.append(label)
    content = {"images": files, "annotations": labels}
    content["categories"] = [each for each in listed if not is_background(str(each["name"]))]
    (root / "annotations").mkdir(exist_ok=True)
    (root / f"annotations/instances_{name}.json").write_text(json.dumps(content, default=bytes.decode))


def train_and_score(arm: str, seed: int, pool: Images, scored: Images, args: argparse.Namespace) -> dict[str, float]:
    kind, _, count = arm.partition(":")
    name = arm.replace(":", "-") + f"-{seed}" * (kind in ("third", "random", "unlabelled"))
    root, run = args.output / "data" / name, args.output / f"{arm.replace(':', '-')}-{seed}{args.tag}"
    if (run / "scores.json").exists():
        return json.loads((run / "scores.json").read_text())
    order = [pool[i] for i in np.random.default_rng(seed).permutation(len(pool))]
    if not (root / "annotations/instances_val.json").exists():
        chosen = order[: int(count)] if count else pool
        if kind == "suggested":
            links = link_images(args.output / "data/pool", pool)
            paths = suggest([links[0].parent], int(count), load_config("small").model.backbone)
            chosen = [pool[links.index(Path(path))] for path in paths]
        write_split(root, "train", chosen, kind, seed)
        write_split(root, "val", scored)
    settings = [f"data.root={root}", f"train.seed={seed}", f"output={run}", "data.copies=scored", "data.ask=false"]
    settings += ["train.validate_every=null", "train.final_eval=false", f"data.partial={kind == 'third'}"]
    if kind == "unlabelled":
        settings.append(f"data.unlabelled={link_images(root.with_name(f'{name}-rest'), order[int(count) :])[0].parent}")
    metrics = upsnet.evaluate(upsnet.train(args.cfg, settings + args.settings).weights, ["data.partial=false"])
    (run / "scores.json").write_text(json.dumps(scores := {key: metrics[key] for key in FIGURES}))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("words", nargs="+", metavar="LABELS key=value")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--cfg", default="small")
    parser.add_argument("--seeds", type=lambda text: [*map(int, text.split(","))], default="0,1,2")
    parser.add_argument("--images", type=int, help="use only so many of the training images")
    parser.add_argument("--held-out", action="store_true", help="score on a fifth of them, as for choosing settings")
    parser.add_argument("--tag", default="", help="ends the runs' names, to keep those of other settings apart")
    args = parser.parse_intermixed_args()
    args.output, args.settings = args.output.resolve(), [word for word in args.words if "=" in word]
    train, val = open_training(DataConfig(root=args.root))
    assert val, "the data has too few images to hold some out"
    pool = [(train, i) for i in np.random.default_rng(0).permutation(len(train)).tolist()[: args.images]]
    scored = [(val, i) for i in range(len(val))]
    if args.held_out:
        scored, pool = pool[: len(pool) // 5], pool[len(pool) // 5 :]

    arms = [word for word in args.words if "=" not in word]
    runs = {arm: [train_and_score(arm, seed, pool, scored, args) for seed in args.seeds] for arm in arms}
    print("| Labels | PQ | Things PQ | Mask AP | PQ by seed |\n|---|---|---|---|---|")
    for arm, own in runs.items():
        means = (f"{fmean(run[key] for run in own):.1f} |" for key in FIGURES)
        print(f"| {arm}{args.tag} |", *means, ", ".join(f"{run['pq']:.1f}" for run in own), "|")


if __name__ == "__main__":
    main()
