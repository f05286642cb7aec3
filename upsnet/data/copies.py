"""Finding the images that show the same thing: copies, flips and turns of one image, and neighbouring video frames.

Each image is decoded once, to a small grey thumbnail. Hashing the thumbnails proposes a few likely copies of each
image, which are then compared in detail. Frames are proposed by their names, and confirmed by their thumbnails. The
work grows in proportion to the images, and the outcome is cached.
"""

import hashlib
import itertools
import logging
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from filelock import FileLock

from upsnet.data.filenames import stamp
from upsnet.data.records import read_each, spread
from upsnet.errors import InputError
from upsnet.io.channels import UnreadableImage
from upsnet.io.images import read_preview
from upsnet.io.resizing import in_channel_groups
from upsnet.storage.atomic import replacing

log = logging.getLogger(__name__)

_VERSION = 2  # of the cached outcome; raise it when a rule changes
_SIDE = 32  # of a thumbnail

_TABLES, _WINDOW = 12, 6  # each image meets this many others in each of this many hash orders
_SIMILAR_SPECTRA, _SIMILAR_THUMBNAILS = 0.97, 0.9  # correlations from which a pair is compared in detail
_MAX_MISSES = 2  # failed comparisons of an image, which bound the work on a set of look-alikes
_DETAIL = 256  # the largest side at which two images are compared
_LOCAL_TOLERANCE, _MEAN_TOLERANCE = 0.08, 0.005  # of the range of brightness: at any place, and on average
_COLOR_TOLERANCE = 0.06  # in standard deviations
_VISIBLE_GRAIN, _SIMILAR_GRAIN = 0.003, 0.2  # a fraction of the range of brightness, and a correlation

_MAX_SHIFT = 4  # between neighbouring frames, in pixels of a thumbnail
_SIMILAR_FRAMES, _LONE_PAIR = 0.6, 0.8  # the least correlation of their detail: in a clip, and of just two frames
_NEARER = 0.4  # neighbouring frames differ by at most this fraction of what other images do
_BUSY = 60  # pixels of a thumbnail that hold its detail, from which a match is no accident
_UNRELATED = 0.4  # a correlation that other images stay below, unless all show one apparatus or ground
_REACH = 5  # frames of a clip that are at most this far apart are neighbours
_VIDEO_WORDS = re.compile(r"frame|clip|video|mp4", re.IGNORECASE)


class Copies(NamedTuple):
    """How N images are related. Images are known by their positions."""

    original: np.ndarray  # [N]: the first of each image's copies, which may be the image itself
    frames: np.ndarray  # [P, 2]: pairs of neighbouring frames
    hashes: np.ndarray = np.zeros(0, np.int64)  # [N]: of the pixels, however flipped or turned; 0 for a blank image


def find_copies(paths: Sequence[str], cache: Path) -> Copies:
    """Relate these image files, or read the outcome from the folder `cache` if none of them has changed."""
    key = hashlib.sha256(ascii((_VERSION, paths)).encode()).hexdigest()[:24]
    state = hashlib.sha256(ascii(read_each(stamp, paths)).encode()).digest()
    file = cache / "copies" / key
    try:
        if (numbers := _stored(file, state)) is None:
            file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(file.with_suffix(".lock")):  # the other ranks wait here, and then find it written
                if (numbers := _stored(file, state)) is None:
                    numbers = np.concatenate([each.ravel() for each in _compare(paths)]).astype("<i8")
                    with replacing(file) as partial:
                        partial.write_bytes(hashlib.sha256(state + numbers.tobytes()).digest() + numbers.tobytes())
    except OSError as error:
        raise InputError(
            f"{cache}: cannot be written ({error.strerror}). Free some space, or set UPSNET_CACHE to a writable folder."
        ) from error
    original, frames, hashes = np.split(numbers, [len(paths), len(numbers) - len(paths)])
    return Copies(original, frames.reshape(-1, 2), hashes)


def _stored(file: Path, state: bytes) -> np.ndarray | None:
    """Return the numbers in a cache file, or None if it is missing, damaged or of another `state` of the images."""
    content = file.read_bytes() if file.exists() else b""
    is_valid = content[:32] == hashlib.sha256(state + content[32:]).digest()
    return np.frombuffer(content, "<i8", offset=32) if is_valid else None


class Groups:
    """Disjoint sets of the numbers below `count`. Each set is known by its lowest member."""

    def __init__(self, count: int, pairs: Iterable[Sequence[int]] = ()) -> None:
        self._parents = list(range(count))
        for a, b in pairs:
            self.join(a, b)

    def __getitem__(self, member: int) -> int:
        parents = self._parents
        while parents[member] != member:
            parents[member] = parents[parents[member]]
            member = parents[member]
        return member

    def join(self, a: int, b: int) -> None:
        low, high = sorted((self[a], self[b]))
        self._parents[high] = low

    def labels(self) -> np.ndarray:
        """Return [count]: the set of each number."""
        return np.array([self[member] for member in range(len(self._parents))], np.int64)


def _compare(paths: Sequence[str]) -> Copies:
    log.log(logging.INFO if len(paths) > 2000 else logging.DEBUG, "Looking for copies among %d images", len(paths))
    thumbnails, checksums = np.zeros((len(paths), _SIDE, _SIDE), np.uint8), [0] * len(paths)
    hashes = np.zeros(len(paths), np.int64)

    def shrink(i: int) -> None:
        pixels = read_preview(paths[i], 2 * _SIDE)
        checksums[i], grey = zlib.crc32(pixels.data), _resized(_grey(pixels), _SIDE)[..., 0]
        cv2.normalize(grey, thumbnails[i], 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
        hashes[i] = _hash(pixels) if thumbnails[i].any() else 0

    read_each(shrink, range(len(paths)))  # an unreadable image stays blank, and is named where it is used
    usable = np.flatnonzero(thumbnails.any(axis=(1, 2)))  # blank images are alike without being related
    original = _match_copies(paths, thumbnails, checksums, usable)
    return Copies(original, _match_frames(paths, thumbnails, usable), hashes)


def image_hash(path: str) -> int:
    """Return what `Copies.hashes` has for an image that is not blank. Raises `UnreadableImage`."""
    return _hash(read_preview(path, 2 * _SIDE))


def _hash(pixels: np.ndarray) -> int:
    """Hash [H, W, C] pixels by the sums of their rows and columns, in an order that flips and turns leave unchanged."""
    sums = (np.einsum(kept, pixels, dtype=np.float64) for kept in ("hwc->hc", "hwc->wc"))
    sides = sorted(min(each.tobytes(), each[::-1].tobytes()) for each in sums)
    return int.from_bytes(hashlib.sha256(b"".join(sides)).digest()[:8], signed=True)


def _grey(pixels: np.ndarray) -> np.ndarray:
    """[H, W, C] -> [H, W, 1]."""
    if pixels.shape[2] == 3:
        return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
    return pixels.mean(axis=2, dtype=np.float32, keepdims=True)


def _resized(pixels: np.ndarray, side: int) -> np.ndarray:
    """[H, W, C] -> [side, side, C]."""
    return in_channel_groups(lambda group: cv2.resize(group, (side, side), interpolation=cv2.INTER_AREA), pixels)


def _match_copies(paths: Sequence[str], thumbnails: np.ndarray, checksums: list[int], usable: np.ndarray) -> np.ndarray:
    """Return [N]: the first of each image's copies."""
    groups, misses = Groups(len(paths)), [0] * len(paths)
    read = lru_cache(8)(lambda i: read_preview(paths[i], 2 * _DETAIL))
    first: dict[tuple[int, int], int] = {}
    for i in usable.tolist():
        groups.join(i, first.setdefault((checksums[i], zlib.crc32(thumbnails[i])), i))
    distinct = np.array(list(first.values()), np.int64)
    for a, b in distinct[_likely_pairs(_spectra(thumbnails[distinct]))].tolist():
        if min(misses[a], misses[b]) >= _MAX_MISSES or groups[a] == groups[b]:
            continue
        ours, theirs = _detail(thumbnails[a]), _detail(thumbnails[b])
        product, view = max((np.vdot(ours, _view(theirs, view)), view) for view in range(8))
        is_likely = product > _SIMILAR_THUMBNAILS * cv2.norm(ours) * cv2.norm(theirs)
        try:
            if is_likely and _is_same_picture(read(a), _view(read(b), view)):
                groups.join(a, b)
                continue
        except UnreadableImage as error:  # it is named where it is used
            log.debug("Not compared: %s", error)
        misses[a], misses[b] = misses[a] + 1, misses[b] + 1
    return groups.labels()


def _spectra(thumbnails: np.ndarray) -> np.ndarray:
    """[N, H, W] -> [N, D]: unit vectors that flips and turns leave unchanged.

    A flip changes only the signs of an image's cosine transform, and a turn also transposes it.
    """
    frequencies = np.arange(8, dtype=np.float32)
    waves = np.cos(np.pi / _SIDE * np.outer(frequencies, np.arange(_SIDE) + 0.5), dtype=np.float32)
    sizes = np.abs(waves @ thumbnails @ waves.T) * np.add.outer(frequencies, frequencies)  # fine ones are fainter
    turned, is_upper = sizes.swapaxes(1, 2), np.less_equal.outer(frequencies, frequencies)
    spectra = np.where(is_upper, np.maximum(sizes, turned), np.minimum(sizes, turned)).reshape(-1, is_upper.size)
    return np.asarray(spectra / (np.linalg.norm(spectra, axis=1, keepdims=True) + 1e-6))


def _likely_pairs(spectra: np.ndarray) -> np.ndarray:
    """Return [P, 2]: pairs of similar spectra, the most similar first.

    Sorting them by their sides of 32 random planes brings similar ones together (locality-sensitive hashing).
    """
    count, rng = len(spectra), np.random.default_rng(0)
    if count < 2:
        return np.zeros((0, 2), np.int64)
    centred, keys, scores = spectra - spectra.mean(axis=0), [], []
    for _ in range(_TABLES):
        sides = centred @ rng.standard_normal((spectra.shape[1], 32), np.float32) > 0
        order = np.argsort(np.packbits(sides, axis=1).view(">u4").ravel(), kind="stable")
        ordered = spectra[order]
        for step in range(1, min(_WINDOW + 1, count)):
            similarity = np.einsum("nd,nd->n", ordered[:-step], ordered[step:])
            near = np.flatnonzero(similarity > _SIMILAR_SPECTRA)
            a, b = order[near], order[near + step]
            keys.append(np.minimum(a, b) * count + np.maximum(a, b))
            scores.append(similarity[near])
    pairs, firsts = np.unique(np.concatenate(keys), return_index=True)
    return np.stack(np.divmod(pairs[np.argsort(-np.concatenate(scores)[firsts], kind="stable")], count), axis=1)


def _view(image: np.ndarray, view: int) -> np.ndarray:
    """Return one of the eight flips and turns of an image."""
    return (image.swapaxes(0, 1) if view & 4 else image)[:: -1 if view & 2 else 1, :: -1 if view & 1 else 1]


def _standardised(image: np.ndarray) -> np.ndarray:
    values = image.astype(np.float32)
    return np.asarray((values - values.mean()) / (values.std() or 1))


def _is_same_picture(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether two images [H, W, C] agree everywhere, but for size, exposure and the marks of compression.

    One small object that only one of them has is enough to tell them apart.
    """
    side = int(np.clip(min(*a.shape[:2], *b.shape[:2]) // 2, _SIDE, _DETAIL))
    pair = [_resized(image, side) for image in (a, b)]
    if a.shape[2] == b.shape[2] and all((image != image[..., :1]).any() for image in pair):
        tint = _resized(_standardised(pair[0]) - _standardised(pair[1]), 4)  # coarse, as JPEG blurs colours
        if np.abs(tint).mean() > _COLOR_TOLERANCE:
            return False
    sharp = [_standardised(_grey(image))[..., 0] for image in pair]
    ours, theirs = (cv2.GaussianBlur(image, (0, 0), 0.8) for image in sharp)
    slope = cv2.morphologyEx(ours + theirs, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) / 2
    excess = np.maximum(np.abs(ours - theirs) - slope / 4, 0)  # resizing moves edges a little
    contrast = min(np.ptp(ours), np.ptp(theirs))
    if excess.max() >= _LOCAL_TOLERANCE * contrast or excess.mean() >= _MEAN_TOLERANCE * contrast:
        return False
    if a.shape != b.shape:
        return True
    # Two exposures of like objects have other noise on their plain parts.
    grains = np.subtract(sharp, [ours, theirs])[:, slope <= np.median(slope)]
    return bool(grains.std(axis=1).min() < _VISIBLE_GRAIN * contrast or np.corrcoef(grains)[0, 1] > _SIMILAR_GRAIN)


def _match_frames(paths: Sequence[str], thumbnails: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Return [P, 2]: pairs of images that are numbered in turn, and are far more alike than other images are.

    Images of one apparatus, or of a few objects on a plain ground, can match by accident. Such a pair counts only if
    most numbered neighbours match, as they do in video.
    """
    others = {i: _detail(thumbnails[i]) for i in spread(usable.tolist(), 9)}
    runs = _numbered_runs(paths, usable)
    matches, is_distinctive = {}, {}  # by the pairs that match; the first holds their correlation
    for run in runs:
        is_video = bool(_VIDEO_WORDS.search(Path(paths[run[0]]).name))
        for (i, a), (j, b) in itertools.pairwise((i, _detail(thumbnails[i])) for i in run):
            if (similarity := _correlation(a, b)) < _SIMILAR_FRAMES:
                continue
            usual = sorted(_correlation(a, other) for k, other in others.items() if k not in (i, j)) or [0.8]
            low, high = usual[len(usual) // 3], usual[2 * len(usual) // 3]  # the highest may be of this clip
            if is_video or 1 - similarity < _NEARER * (1 - low):
                by_chance = max(high, _correlation(a, cv2.flip(b, 1)))  # a mere horizon matches when mirrored too
                matches[i, j] = similarity
                is_distinctive[i, j] = by_chance < _UNRELATED and np.sum(a**2) ** 2 > _BUSY * np.sum(a**4)
    most_match, pairs = 2 * len(matches) >= sum(len(run) - 1 for run in runs), []
    for run in runs:
        steps = np.array([matches.get(pair, 0) for pair in itertools.pairwise(run)])
        is_footage, clip = most_match or np.count_nonzero(steps) >= max(3, len(run) / 2), run[:1]
        for n, (i, j) in enumerate(itertools.pairwise(run)):
            is_backed = steps[n] > _LONE_PAIR or np.count_nonzero(steps[max(n - 1, 0) : n + 2]) > 1
            if not steps[n] or not (is_footage or (is_distinctive[i, j] and is_backed)):
                clip = []
            pairs += [(earlier, j) for earlier in clip[-_REACH:]]
            clip.append(j)
    return np.array(pairs, np.int64).reshape(-1, 2)


def _numbered_runs(paths: Sequence[str], usable: np.ndarray) -> list[list[int]]:
    """Return the sets of images whose names differ only in their numbers, each in the order of those numbers."""
    series = defaultdict(list)
    for i in usable.tolist():
        folder, _, name = paths[i].rpartition("/")
        # Label Studio puts a random word before a name, and Roboflow one after it.
        pieces = re.split(r"(\d+)", re.sub(r"^[0-9a-f]{8}-|(\.rf\.\w+)?\.\w+$", "", name))
        series[tuple(pieces[::2])].append((tuple(reversed(folder.split("/"))), tuple(map(int, pieces[1::2])), i))
    runs = []
    for members in series.values():
        # One clip may be shared among the splits' folders, so folders count only as far as they tell names apart.
        names, depth = {member[:2] for member in members}, 0
        while len({(folders[:depth], numbers) for folders, numbers in names}) < len(names):
            depth += 1
        runs.append([i for *_, i in sorted((folders[:depth], numbers, i) for folders, numbers, i in members)])
    return [run for run in runs if len(run) > 1]


def _detail(thumbnail: np.ndarray) -> np.ndarray:
    """Remove the broad shading, which unrelated images share."""
    values = thumbnail.astype(np.float32)
    return np.asarray(values - cv2.GaussianBlur(values, (0, 0), 2))


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Return the correlation of two thumbnails' detail, at the best of the small shifts."""
    padded = cv2.copyMakeBorder(a, _MAX_SHIFT, _MAX_SHIFT, _MAX_SHIFT, _MAX_SHIFT, cv2.BORDER_CONSTANT)
    return float(cv2.matchTemplate(padded, b, cv2.TM_CCORR).max() / (cv2.norm(a) * cv2.norm(b) + 1e-6))
