"""`discover`: from a folder to its description."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from upsnet.config import DataConfig
from upsnet.data.description import DatasetDescription, read_description, with_files
from upsnet.data.discovery import accounting, layouts
from upsnet.data.discovery.label_kinds import find_label_images
from upsnet.data.discovery.splits import with_split_lists
from upsnet.data.discovery.tree import PICTURE_WORDS, Tree, folder_of, words
from upsnet.data.discovery.values import OBJECT, judge_label_images, judge_voc
from upsnet.data.discovery.yolo_columns import judge_lines
from upsnet.data.discovery.yolo_layouts import find_yolo
from upsnet.data.filenames import Pattern, absolute, loose, role_of, walk
from upsnet.data.formats.table import all_formats, find_format
from upsnet.data.records import AUTO, IGNORE, Settings, Source
from upsnet.errors import InputError
from upsnet.storage.ownership import PREDICTIONS_MARK

Purpose = Literal["train", "val"]
PURPOSES: tuple[Purpose, Purpose] = "train", "val"

_FINDERS: dict[str, Callable[[Tree], list[Source]]] = {
    "mapillary": layouts.find_mapillary,
    "cityscapes": layouts.find_cityscapes,
    "coco": layouts.find_coco,
    "labelme": layouts.find_labelme,
    "label-studio": layouts.find_label_studio,
    "voc": layouts.find_voc,
    "yolo": find_yolo,
    "label-images": find_label_images,
}
_JUDGES: dict[str, Callable[[Tree, Sequence[Source]], dict[str, Any]]] = {
    "voc": judge_voc,
    "yolo": judge_lines,
    "label-images": judge_label_images,
}
# The files of predictions that `predict` writes, each with the folders that go with it.
_BARE_PREDICTIONS = {"panoptic.json": ("panoptic", "overlays"), "annotations.json": ("images",)}


def discover(root: Path | None, config: DataConfig | None = None) -> DatasetDescription:
    """Describe the data set in a folder, or complete the description in a YAML file.

    The keys of `config` win over what is found. Without a root, they must name the labels. A split that cannot be
    read without a decision has a `question`.
    """
    config = config or DataConfig()
    given = _given_description(root, config)
    settings = Settings(
        *(config.label_values, config.class_names, config.label_frame or given.settings.label_frame),
        *(config.encoding or given.settings.encoding, config.connected_parts or given.settings.connected_parts),
    )
    tree = Tree(given.root, settings) if root else Tree(Path(os.devnull), settings)
    predictions = [folder for folder in tree.predictions if _find(Tree(folder, settings), None)]
    sources = list(given.sources) or (_find(tree, config.format) if root else [])
    sources = sources or ([] if predictions else _bare_predictions(tree))
    is_recognised = bool(sources) and not given.sources and not find_format(sources[0].format).detect
    if is_recognised and not sources[0].predicted:
        sources = accounting.with_missed_splits(tree, with_split_lists(tree, sources), bool(config.format))
    chosen = {
        "train": given.train_split or _joined(sources, "train"),
        "val": given.val_split or _joined(sources, "val"),
    }
    keyed = []
    for purpose in PURPOSES:
        if source := _named_by_keys(tree, sources, config, purpose):
            sources = [
                source,
                *(
                    s
                    for s in sources
                    if s.name != source.name
                    or (s.layout != source.layout and s.labels.parent == source.labels.parent and s.labels.is_file())
                ),
            ]
            chosen[purpose] = source.name
            keyed.append(source.name)
    sources = _explained(tree, sources, is_given=bool(given.sources))
    unused = accounting.unused_files(tree, sources)
    if is_recognised and not keyed and not config.format:
        sources = [accounting.with_doubts(tree, source, unused) for source in sources]
    warnings = accounting.summarised(
        {path: why for path, why in unused.items() if why == accounting.NO_IMAGE and not keyed}
    )
    warnings = [f"Not used: {line}." for line in warnings]
    if listed := ", ".join(map(str, predictions)):
        warnings.append(
            f"Predictions are labels only when `data.root` lists their folder. These are not used: {listed}"
        )
    return DatasetDescription(
        given.root if root else next((source.root for source in sources), given.root),
        tuple(replace(source, settings=settings, layout=source.layout or source.format) for source in sources),
        settings,
        chosen["train"],
        chosen["val"],
        tuple(accounting.summarised(unused)),
        tuple(warnings),
        "" if sources or not root else accounting.why_nothing_was_found(tree, config.format, predictions),
    )


def _given_description(root: Path | None, config: DataConfig) -> DatasetDescription:
    """Return the description that `root` names, or an empty one if it is a folder."""
    path = absolute(root or ".")
    if path.is_dir():
        return DatasetDescription(path, ())
    if not path.exists():
        raise InputError(f"{root}: no such folder. Set `data.root` to the data set's folder.")
    if path.suffix.lower() not in (".yaml", ".yml"):
        remedy = (
            "give its folder, or give it as `data.train_labels`"
            if path.suffix == ".json"
            else "unpack it if it is an archive"
        )
        raise InputError(f"{root}: `data.root` must be a folder or a description. This is another file; {remedy}.")
    description = read_description(path)
    for source in (source for source in description.sources if not source.kind):
        names = {source.other_values, *(entry.name for entry in source.classes)}
        kind = {"parts": "classes" if source.stuff else "objects", "files": "objects"}.get(
            str(source.label_values), source.label_values
        )
        conflicts = {
            "format": config.format not in (None, source.format),
            "label_values": bool(config.label_values and kind and config.label_values != kind),
            "class_names": bool(config.class_names and source.classes and names.isdisjoint(config.class_names[-1:])),
        }
        if key := next((key for key, differs in conflicts.items() if differs), None):
            raise InputError(
                f"{root}: `data.{key}` contradicts the split `{source.name}`. Unset the key, or edit the file."
            )
    return description


def _find(tree: Tree, chosen_format: str | None) -> list[Source]:
    """Return the splits of every format. Each takes its files, and the next looks only at those that are left."""
    sources: list[Source] = []
    is_named = (tree.root / PREDICTIONS_MARK).is_file()  # predictions count only if the root is their own folder
    stems: set[str] = set()
    for row in [find_format(chosen_format)] if chosen_format else all_formats():
        folders = {*map(folder_of, tree.free_images())} if sources else set()
        is_done = sources and not any(PICTURE_WORDS.isdisjoint(words(folder)) for folder in folders)
        if is_done and row.name != "coco":  # Cityscapes' tools add COCO files to it
            continue
        found = [
            replace(
                source,
                labels=absolute(source.labels),
                image_folders=tuple(map(absolute, source.image_folders)),
                format=row.name,
                predicted=source.predicted or is_named,
                root=tree.root,
            )
            for source in (row.detect(tree.root) if row.detect else _FINDERS[row.name](tree))
            if is_named or not source.predicted
        ]
        if found and row.detect:
            return found
        earlier, taken = {source.name: source for source in sources}, set[str]()
        for source in found:
            images, others = accounting.files_of(tree, source)
            new = {
                path for path in images - tree.taken if not earlier or PICTURE_WORDS.isdisjoint(words(folder_of(path)))
            }
            if earlier:
                stems = stems or {loose(Path(path).stem) for path in tree.taken}
                is_copy = 2 * sum(loose(Path(path).stem) in stems for path in new) >= len(new)
                is_new_role = role_of(source.name) not in (None, *map(role_of, earlier))
                is_extra = row.name == "coco" and source.name not in earlier
                if is_copy and not (is_new_role and new) and not is_extra:
                    reason = f"labels in another format, which `data.format={row.name}` reads"
                    tree.passed_over |= dict.fromkeys((images | others) - tree.taken, reason)
                    continue
                if source.name in earlier:
                    source = replace(source, name=f"{source.name}-{row.name}", joins=source.name)
            sources.append(source)
            taken |= images | others
        tree.taken |= taken
    return sources


def _joined(sources: list[Source], purpose: Purpose) -> str | None:
    """Return the names of a split and of those that are more of it, such as its images in another format."""
    roles = [role_of(source.name) for source in sources]
    role = None if purpose == "train" and purpose not in roles else purpose
    more = [source for source in sources if source.joins and role_of(source.joins) == role]
    return "+".join(dict.fromkeys([more[0].joins, *(source.name for source in more)])) if more else None


def _bare_predictions(tree: Tree) -> list[Source]:
    """Return the predictions in a folder that holds nothing else, so that naming it can only have meant them."""
    present = {path.partition("/")[0] for path in tree.paths}
    for name, folders in _BARE_PREDICTIONS.items():
        if (tree.root / name).is_file() and present <= {name, *folders}:
            source = layouts.coco_source(tree.root / name, tree.root)
            return [source] * source.predicted
    return []


def _named_by_keys(tree: Tree, sources: list[Source], config: DataConfig, purpose: Purpose) -> Source | None:
    """Return the split that `data.train_labels` and `data.train_images` name, or those keys for validation."""
    labels, images = (_path(tree, config, f"{purpose}_{what}") for what in ("labels", "images"))
    if labels:
        old = [s for s in sources if labels == (s.only or s.labels) and not (s.question and not s.files)]
    elif images:
        asked, main = getattr(config, f"{purpose}_split"), [source for source in sources if not source.kind]
        old = [s for s in sources if s.name == asked] or [s for s in main if role_of(s.name) == purpose]
        old = [s for s in old or main if role_of(s.name) in (purpose, None) or s.name == asked]
        old = [s for s in old if s.files or (not s.question and purpose in ("train", role_of(s.name)))]
    else:
        return None
    old = [source for source in old if role_of(source.name) == purpose] or old
    if (
        old
        and (len({source.name for source in old}) == 1 or (labels and labels.is_file()))
        and not (labels and old[0].question)
    ):
        source = old[0]
        if not images:
            return source
        source = replace(source, name=source.name if role_of(source.name) == purpose else purpose, question="")
        if not source.files:
            return replace(source, image_folders=(images,))
        moved = [
            each._replace(images=tree.prefix(images) + each.images.removeprefix(Pattern(each.images).folder))
            for each in source.files
        ]
        if source.format == "labelme" or any(tree.labelled(with_files(source, moved))):
            return with_files(source, moved)
        labels = source.labels
    return _searched(tree, config, purpose, labels, images)


def _searched(tree: Tree, config: DataConfig, purpose: Purpose, labels: Path | None, images: Path | None) -> Source:
    """Return the one split that has these labels and these images, looking for whichever is not given."""
    is_coco = labels and labels.is_file() and config.format in (None, "coco")
    found, home = [], labels and (labels.parent if labels.is_file() else labels)
    given = [path for path in (home, images) if path]
    roots = [tree.root] * all(path.is_relative_to(tree.root) for path in given)
    top = Path(os.path.commonpath(given))
    for root in [] if labels and is_coco and layouts.is_coco(labels) else roots or [top, *top.parents[:2]]:
        for restricted in Tree(root, tree.settings, home, images), *([Tree(root, tree.settings)] if not images else []):
            found = [
                s
                for s in _find(restricted, config.format)
                if not s.kind and (not labels or s.labels.is_relative_to(labels) or s.only == labels)
            ]
            found = [source for source in found if role_of(source.name) == purpose] or found
            if found:
                break
        if found:
            break
    if labels and is_coco and not found:
        found = [layouts.coco_source(labels, tree.root if config.root else labels.parent)]
    if len({source.name for source in found}) != 1:
        keys = " and ".join(f"`data.{purpose}_{key}`" for key, path in (("labels", labels), ("images", images)) if path)
        names = [next((name for _, names in walk(path) for name in names), "no file") for path in given]
        cause = (
            f"They hold the splits {', '.join(s.name for s in found)}"
            if found
            else f"Found {' and '.join(names)}, but no pairs"
        )
        raise InputError(f"{labels or images}: {keys} must name the labels of one split, in a known format. {cause}.")
    source = replace(found[0], name=found[0].name if role_of(found[0].name) == purpose else purpose)
    return (
        replace(source, image_folders=(images,))
        if images and (not source.files or source.format == "labelme")
        else source
    )


def _path(tree: Tree, config: DataConfig, key: str) -> Path | None:
    """Return a path from the config, which may start from the working folder or from the root."""
    given = getattr(config, key)
    if given is None:
        return None
    for path in map(absolute, (given, tree.root / given)):
        if path.exists():
            return path
    raise InputError(f"{given}: `data.{key}` names this, but it does not exist.")


def _explained(tree: Tree, sources: list[Source], is_given: bool) -> list[Source]:
    """Fill in what the values of the labels mean. The splits of one kind are judged together, to be read alike."""
    groups, explained = defaultdict(list), list(sources)
    for i, source in enumerate(sources):
        if source.format not in _JUDGES or not source.files or find_format(source.format).detect:
            continue
        if is_given and not any(tree.labelled(source)) and role_of(source.name) != "test":
            explained[i] = replace(source, question=source.question or _why_no_pairs(tree, source))
        elif is_given and (source.classes or source.class_list or source.label_values or source.other_values != IGNORE):
            explained[i] = _with_defaults(source)
        else:
            groups[source.format, source.kind, source.classes].append(i)
    for (format_name, *_), positions in groups.items():
        fields = _JUDGES[format_name](tree, [sources[i] for i in positions])
        for i in positions:
            own = {"notes": sources[i].notes + fields["notes"], "question": sources[i].question or fields["question"]}
            own |= {} if sources[i].stuff is None else {"stuff": sources[i].stuff}
            explained[i] = replace(sources[i], **fields | own)
    return explained


def _with_defaults(source: Source) -> Source:
    """Complete the meanings that a description gives for label images, without looking at the files."""
    if source.format != "label-images":
        return source
    count = len({entry.name for entry in source.classes if entry.is_class})
    label_values = source.label_values or ("classes" if count > 1 or source.class_list else "parts")
    is_unnamed = not count and not source.class_list and source.other_values == IGNORE and not source.files[0].category
    other = (AUTO if label_values == "classes" else OBJECT) if is_unnamed else source.other_values
    return replace(source, label_values=label_values, other_values=other)


def _why_no_pairs(tree: Tree, source: Source) -> str:
    files = source.files[0]
    pairs = tree.pairs(source, files)
    image, label = next(iter(pairs.labels), None), next(iter(pairs.strays), None)
    if image and label:
        return f"{image} and {label} do not pair. The fields that both patterns have must have the same values."
    return f"No file under {source.root} fits {files.labels if image else files.images}. Mend that pattern."
