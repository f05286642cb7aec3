"""Migrations of the records that an evaluation writes."""

from collections.abc import Callable
from typing import Any

Record = dict[str, Any]


def _gained_a_checksum(record: Record) -> Record:
    return record


RESULTS: list[Callable[[Record], Record]] = [_gained_a_checksum]
