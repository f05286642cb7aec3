"""Repeat-factor sampling for rare classes (Gupta et al., LVIS, 2019)."""

import numpy as np


def repeat_factors(images: np.ndarray, classes: np.ndarray, count: int, threshold: float) -> np.ndarray:
    """[count]: for each image `sqrt(threshold / f)`, where a fraction f of the images has its rarest class.

    `images` and `classes` have an entry for each segment. An image with no segment gets 0.
    """
    span = classes.max(initial=0) + 1
    pairs = np.sort(images.astype(np.int64) * span + classes)  # `np.unique` hashes, which is far slower
    images, classes = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], span)
    fractions = np.bincount(classes)[classes] / count
    factors = np.zeros(count)
    np.maximum.at(factors, images, np.sqrt(threshold / fractions))
    return factors


def repeated(factors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One epoch's images, each as often as its factor, rounded up or down at random. Every epoch is as long."""
    ends = np.cumsum(factors)
    length = int(np.ceil(ends[-1]))
    return np.searchsorted(ends[:-1], (np.arange(length) + rng.random()) * ends[-1] / length, side="right")
