"""Checksums of files, tensors and JSON records, so that damage is noticed when they are read back."""

from __future__ import annotations

import json
import logging
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)
CHECKSUM_KEY = "crc32"


class ChecksumError(ValueError):
    """What was read is not what was written."""

    def __init__(self) -> None:
        super().__init__("its checksum does not match")


def file_checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def tensor_checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """Eight hex digits that cover the tensors' names, shapes and values, and a text that is stored with them."""
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        values = tensors[name].detach().cpu().contiguous().numpy()
        crc = zlib.crc32(values.reshape(-1).data, zlib.crc32(f"{name}{values.shape}".encode(), crc))
    return f"{crc:08x}"


def with_checksum(record: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON record with its checksum as a last key. Spacing and the order of keys do not enter it."""
    content = json.loads(json.dumps({key: value for key, value in record.items() if key != CHECKSUM_KEY}))
    return content | {CHECKSUM_KEY: zlib.crc32(json.dumps(content, sort_keys=True).encode())}


def parse_record(text: str | bytes) -> dict[str, Any]:
    """The JSON record without its checksum, which only version 1 may lack. Raises `ValueError` if it is damaged."""
    record = json.loads(text)
    if not isinstance(record, dict):
        raise ValueError("it holds no JSON object")
    stated = record.pop(CHECKSUM_KEY, None)
    if (stated is not None or record.get("format_version", 1) != 1) and stated != with_checksum(record)[CHECKSUM_KEY]:
        raise ChecksumError
    return record


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """The sound records of a .jsonl file, if it exists. Each damaged line is named in the log and skipped."""
    records = []
    *lines, _torn_by_a_crash = path.read_bytes().split(b"\n") if path.exists() else [b""]
    for number, line in enumerate(lines, start=1):
        try:
            records.append(parse_record(line))
        except ValueError as error:
            log.warning("%s, line %d is damaged (%s), and is skipped.", path, number, error)
    return records
