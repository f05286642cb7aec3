"""Which folder an evaluation's results go to, so that none replaces the results of another.

The first takes `eval/`. Others go beside it, to a folder named after their identity. Results are only ever replaced
by those of the same data and settings, and only if their weights are the same or no longer exist.
"""

import hashlib
import itertools
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from upsnet.evaluation.identity import MODEL_FILE, Identity, holds_weights
from upsnet.evaluation.records import METRICS_JSON, read_if_sound
from upsnet.storage.ownership import OutputFolder, is_run_folder, open_output

log = logging.getLogger(__name__)

MAIN_FOLDER = "eval"


def result_folders(parent: Path) -> list[Path]:
    """The folders of results in `parent`: `eval/` first, and then the others from the newest to the oldest."""
    others = sorted(parent.glob(f"{MAIN_FOLDER}-*/{METRICS_JSON}"), key=lambda path: -path.stat().st_mtime)
    return [path.parent for path in [parent / MAIN_FOLDER / METRICS_JSON, *others] if path.is_file()]


def choose_folder(parent: Path, identity: Identity, has_room: Callable[[Path], bool], *, is_runs_own: bool) -> Path:
    """The folder for these results. It passes over any where the user's files leave no room for them.

    A run's own results are those of its `model.safetensors`, on the data and with the settings of its training.
    """
    wanted = [parent / MAIN_FOLDER] if is_runs_own else _folders_open_to(identity, parent)
    return next(filter(has_room, itertools.chain(wanted, _numbered(parent, _folder_name(identity)))))


def _folders_open_to(identity: Identity, parent: Path) -> Iterator[Path]:
    for folder in result_folders(parent):
        if (earlier := stated_identity(folder)) and earlier.is_same(identity):
            yield folder
    if identity.weights.file == MODEL_FILE or not is_run_folder(parent):
        main = parent / MAIN_FOLDER
        earlier = stated_identity(main)
        if not (main / METRICS_JSON).exists() or (earlier and _is_superseded(earlier, identity, parent)):
            yield main


def make_way(folder: OutputFolder, identity: Identity) -> None:
    """Copy the results in `folder` to one of their own, unless those of `identity` may replace them."""
    parent, metrics = folder.root.parent, read_if_sound(folder.root / METRICS_JSON, warn=False)
    if metrics is None:
        return
    earlier = Identity.stated_in(metrics)
    if earlier and _is_superseded(earlier, identity, parent):
        return
    stem = _folder_name(earlier) if earlier else f"{MAIN_FOLDER}-earlier"
    with open_output(next(path for path in _numbered(parent, stem) if not os.path.lexists(path))) as target:
        # `metrics.json` comes last, so that a kill cannot leave it beside a part of its files.
        for name in sorted(folder.names, key=lambda name: name == METRICS_JSON):
            if folder.is_free(name) and (folder.root / name).is_file():
                shutil.copyfile(folder.root / name, target.claim(name))
    log.info("%s held the results of other weights, data or settings. They are now in %s", folder.root, target.root)


def stated_identity(folder: Path) -> Identity | None:
    """The identity of the results in a folder, if they are there, sound, and state one."""
    return Identity.stated_in(read_if_sound(folder / METRICS_JSON, warn=False) or {})


def _is_superseded(earlier: Identity, later: Identity, parent: Path) -> bool:
    if not earlier.is_same_test(later):
        return False
    files = dict.fromkeys([parent / earlier.weights.file, *parent.glob("*.safetensors")])  # they may have been renamed
    return earlier.is_same(later) or not any(holds_weights(file, earlier.weights.checksum) for file in files)


def _folder_name(identity: Identity) -> str:
    facts = json.dumps([identity.weights.checksum, identity.data.fingerprint, identity.settings], sort_keys=True)
    words = [re.sub(r"\W+", "_", word)[:24] for word in (Path(identity.weights.file).stem, identity.data.split)]
    return "-".join([MAIN_FOLDER, *words, hashlib.sha256(facts.encode()).hexdigest()[:8]])


def _numbered(parent: Path, name: str) -> Iterator[Path]:
    return itertools.chain([parent / name], (parent / f"{name}-{number}" for number in itertools.count(2)))
