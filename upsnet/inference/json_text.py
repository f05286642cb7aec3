"""JSON a piece at a time, as the outlines of a large image would take gigabytes as Python lists."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

ROWS_AT_A_TIME = 10_000


def json_pieces(value: Any) -> Iterator[str]:
    """Yield the text that `json.dumps` would give. Arrays and iterators stand for lists; real lists hold neither."""
    if isinstance(value, np.ndarray):
        yield "["
        for start in range(0, len(value), ROWS_AT_A_TIME):
            yield ", " * bool(start) + json.dumps(value[start : start + ROWS_AT_A_TIME].tolist())[1:-1]
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        for number, item in enumerate(value):
            yield ", " * bool(number)
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, dict) and any(isinstance(item, np.ndarray | Iterator | dict) for item in value.values()):
        yield "{"
        for number, (key, item) in enumerate(value.items()):
            yield f"{', ' * bool(number)}{json.dumps(key)}: "
            yield from json_pieces(item)
        yield "}"
    else:
        yield json.dumps(value)
