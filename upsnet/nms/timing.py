"""Timing a kernel against torch on a card, and keeping the result for every card of its kind."""

import hashlib
import json
import logging
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
import torchvision

from upsnet.storage.atomic import write_text
from upsnet.storage.cache import cache_folder
from upsnet.storage.integrity import file_checksum, parse_record, with_checksum

log = logging.getLogger(__name__)

_FORMAT_VERSION = 2  # version 1 of any record may lack its checksum
_REPEATS = 5


class Times(NamedTuple):
    """In seconds."""

    ours: float
    torch: float


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The shortest of some runs, after one that warms up. Other work on the card can only lengthen them."""
    times = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times[1:])


def remembered(subject: tuple[str, ...], kernels: ModuleType, measure: Callable[[], Times | None]) -> Times | None:
    """The times of `subject` under this build and this torch, from the cache or else measured."""
    key = [*subject, torch.__version__, torchvision.__version__, _checksum(kernels)]
    path = cache_folder() / "kernels" / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:24]}.json"
    try:
        record = parse_record(path.read_bytes())
        return Times(float(record["ours"]), float(record["torch"]))
    except (OSError, ValueError, KeyError) as error:
        log.debug("%s will be measured: %s", path, error)
    if (times := measure()) is None:
        return None
    try:
        write_text(path, json.dumps(with_checksum({"format_version": _FORMAT_VERSION, "of": key, **times._asdict()})))
    except OSError as error:
        log.info("%s cannot be written (%s), so each start times the kernels anew.", path.parent, error.strerror)
    return times


@cache
def _checksum(kernels: ModuleType) -> int:
    return file_checksum(Path(str(kernels.__file__)))
