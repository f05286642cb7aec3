"""`discover`: from a folder to its description."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from upsnet.config import DataConfig
from upsnet.data.description import DatasetDescription, read_description
from upsnet.data.discovery import accounting
from upsnet.data.discovery.named_paths import PURPOSES, Purpose, with_named_paths
from upsnet.data.discovery.recognition import bare_predictions, find_splits
from upsnet.data.discovery.splits import with_split_lists
from upsnet.data.discovery.tree import Tree
from upsnet.data.discovery.values import OBJECT, judge_label_images, judge_voc, with_shares
from upsnet.data.discovery.yolo_columns import judge_lines
from upsnet.data.filenames import absolute, role_of
from upsnet.data.formats.table import find_format
from upsnet.data.records import AUTO, IGNORE, UNDECIDED, UNSPLIT, Settings, Source
from upsnet.errors import InputError

_JUDGES: dict[str, Callable[[Tree, Sequence[Source]], dict[str, Any]]] = {
    "voc": judge_voc,
    "yolo": judge_lines,
    "label-images": judge_label_images,
}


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
        boxes=config.masks_from_boxes is not None,
    )
    tree = Tree(given.root, settings) if root else Tree(Path(os.devnull), settings)
    predictions = [folder for folder in tree.predictions if find_splits(Tree(folder, settings), None)]
    sources = list(given.sources) or (find_splits(tree, config.format) if root else [])
    sources = sources or ([] if predictions else bare_predictions(tree))
    is_recognised = bool(sources) and not given.sources and not find_format(sources[0].format).detect
    if is_recognised and not sources[0].predicted:
        sources = accounting.with_missed_splits(tree, with_split_lists(tree, sources), bool(config.format))
    chosen = {purpose: getattr(given, f"{purpose}_split") or _joined(sources, purpose) for purpose in PURPOSES}
    sources, keyed = with_named_paths(tree, sources, config)
    sources = _explained(tree, sources, is_given=bool(given.sources))
    unused = accounting.unused_files(tree, sources)
    if is_recognised and not keyed and not config.format:
        sources = [accounting.with_doubts(tree, source, unused) for source in sources]
    worrying = {path: why for path, why in unused.items() if accounting.is_worrying(path, why)}
    warnings = [f"Not used: {line}." for line in accounting.summarised({} if keyed else worrying)]
    if (
        {role_of(source.name) for source in sources} >= {"train", "val"}
        and not config.train_split
        and not given.sources
    ):
        extra = (source for source in sources if source.name == UNSPLIT and source.files and not keyed)
        warnings += [
            f"{s.labels} holds labels of no split, which are not used (`data.train_split` can add `{UNSPLIT}`)."
            for s in extra
        ]
    if listed := ", ".join(map(str, predictions)):
        warnings.append(
            f"Predictions are labels only when `data.root` lists their folder. These are not used: {listed}"
        )
    return DatasetDescription(
        given.root if root else next((source.root for source in sources), given.root),
        tuple(replace(source, settings=settings, layout=source.layout or source.format) for source in sources),
        settings,
        keyed.get("train", chosen["train"]),
        keyed.get("val", chosen["val"]),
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


def _joined(sources: list[Source], purpose: Purpose) -> str | None:
    """Return the names of a split and of those that are more of it, such as its images in another format."""
    roles = [role_of(source.name) for source in sources]
    role = None if purpose == "train" and purpose not in roles else purpose
    more = [source for source in sources if source.joins and role_of(source.joins) == role]
    return "+".join(dict.fromkeys([more[0].joins, *(source.name for source in more)])) if more else None


def _explained(tree: Tree, sources: list[Source], is_given: bool) -> list[Source]:
    """Fill in what the values of the labels mean. The splits of one kind are judged together, to be read alike."""
    groups, explained = defaultdict(list), list(sources)
    for i, source in enumerate(sources):
        if source.format not in _JUDGES or not source.files or find_format(source.format).detect:
            continue
        if is_given and not any(tree.labelled(source)) and role_of(source.name) != "test":
            explained[i] = replace(source, question=source.question or _why_no_pairs(tree, source))
        elif is_given and (source.classes or source.class_list or source.label_values or source.other_values != IGNORE):
            explained[i] = _with_defaults(tree, source)
        else:
            groups[source.format, source.kind, source.classes].append(i)
    for (format_name, *_), positions in groups.items():
        fields = _JUDGES[format_name](tree, [sources[i] for i in positions])
        for i in positions:
            own = {"notes": sources[i].notes + fields["notes"], "question": sources[i].question or fields["question"]}
            own |= {} if sources[i].stuff is None else {"stuff": sources[i].stuff}
            explained[i] = replace(sources[i], **fields | own)
    return explained


def _with_defaults(tree: Tree, source: Source) -> Source:
    """Complete the meanings that a description gives for label images, without guessing from the files."""
    if source.format != "label-images":
        return source
    count = len({entry.name for entry in source.classes if entry.is_class})
    label_values = source.label_values or ("classes" if count > 1 or source.class_list else "parts")
    is_unnamed = source.other_values in (IGNORE, UNDECIDED) and not (
        count or source.class_list or source.files[0].category
    )
    other = (AUTO if label_values == "classes" else OBJECT) if is_unnamed else source.other_values
    source = replace(source, label_values=label_values, other_values=other)
    return with_shares(tree, source) if count and label_values != "files" else source


def _why_no_pairs(tree: Tree, source: Source) -> str:
    files = source.files[0]
    pairs = tree.pairs(source, files)
    image, label = next(iter(pairs.labels), None), next(iter(pairs.strays), None)
    if image and label:
        return f"{image} and {label} do not pair. The fields that both patterns have must have the same values."
    return f"No file under {source.root} fits {files.labels if image else files.images}. Mend that pattern."
