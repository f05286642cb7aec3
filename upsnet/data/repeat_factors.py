"""Repeat-factor sampling for rare classes (Gupta et al., LVIS, 2019)."""

import numpy as np

from upsnet.data.split import Split


def repeat_factors(split: Split, threshold: float) -> np.ndarray:
    """[N]: for each image `sqrt(threshold / f)`, at least 1, where a fraction f of the images has its rarest class."""
    table, count = split.segment_table(), len(split.categories)
    pairs = np.sort(table.image.astype(np.int64) * count + table.classes)  # `np.unique` hashes, which is far slower
    images, classes = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], count)
    fractions = np.bincount(classes)[classes] / len(split)
    factors = np.ones(len(split))
    np.maximum.at(factors, images, np.sqrt(threshold / fractions))
    return factors


def repeated(factors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One epoch's images, each as often as its factor, rounded up or down at random. Every epoch is as long."""
    ends = np.cumsum(factors)
    length = int(np.ceil(ends[-1]))
    return np.searchsorted(ends[:-1], (np.arange(length) + rng.random()) * ends[-1] / length, side="right")
