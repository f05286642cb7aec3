"""Migrations of the records in a folder of predictions."""

from collections.abc import Callable
from typing import Any

Record = dict[str, Any]

PREDICTIONS: list[Callable[[Record], Record]] = []
