"""Areas and boxes of an id map, in time that does not grow with the number of segments."""

import numpy as np


def measure(ids: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For the ids 1..count of an [H, W] map: areas, int64 [count], and boxes `x1 y1 x2 y2`, int64 [count, 4].

    The box of an id with no pixels means nothing.
    """
    height, width = ids.shape
    is_start = np.ones(ids.shape, bool)
    is_start[:, 1:] = ids[:, 1:] != ids[:, :-1]
    starts = np.flatnonzero(is_start)  # of each run of one id within a row
    lengths = np.diff(starts, append=ids.size)
    rows, columns = np.divmod(starts, width)
    owners = ids[rows, columns]
    boxes = np.tile(np.array([width, height, 0, 0]), (count + 1, 1))
    np.minimum.at(boxes[:, 0], owners, columns)
    np.minimum.at(boxes[:, 1], owners, rows)
    np.maximum.at(boxes[:, 2], owners, columns + lengths)
    np.maximum.at(boxes[:, 3], owners, rows + 1)
    return np.bincount(owners, lengths, count + 1)[1:].astype(np.int64), boxes[1:]
