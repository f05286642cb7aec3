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
    """Return the CRC-32 of a file's bytes."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def tensor_checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """Return eight hex digits that cover the tensors' names, shapes and values, and a text stored with them."""
    import torch  # slow to import, and whoever has tensors has done so

    crc = zlib.crc32(text.encode(errors="backslashreplace"))
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu()
        crc = zlib.crc32(f"{name}{tuple(tensor.shape)}".encode(), crc)
        if tensor.numel():  # read as bytes, because NumPy has no bfloat16
            flat = tensor.contiguous().as_strided([tensor.numel()], [1])
            crc = zlib.crc32(flat.view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def with_checksum(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a JSON record with its checksum added. Spacing and the order of keys do not affect it."""
    content = json.loads(json.dumps({key: value for key, value in record.items() if key != CHECKSUM_KEY}))
    return content | {CHECKSUM_KEY: zlib.crc32(json.dumps(content, sort_keys=True).encode())}


def parse_object(text: str | bytes) -> dict[str, Any]:
    """Return the JSON object in a text, or raise `ValueError`."""
    try:
        record = json.loads(text)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    if not isinstance(record, dict):
        raise ValueError("it holds no JSON object")
    return record


def without_checksum(record: dict[str, Any]) -> dict[str, Any]:
    """Take the checksum out of a record, and raise `ChecksumError` if it is missing or wrong."""
    if record.pop(CHECKSUM_KEY, None) != with_checksum(record)[CHECKSUM_KEY]:
        raise ChecksumError
    return record


def parse_record(text: str | bytes) -> dict[str, Any]:
    """Return a JSON record without the checksum that it may have, or raise `ValueError` if it is damaged."""
    record = parse_object(text)
    return without_checksum(record) if CHECKSUM_KEY in record else record


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Return the records of a .jsonl file, if it exists. A damaged line is logged and skipped."""
    records = []
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    for number, line in enumerate(lines, start=1):
        try:
            records.append(parse_record(line))
        except ValueError as error:
            if line.strip() and number < len(lines):  # a last line with no end was torn by a crash, or is still growing
                log.warning("%s, line %d is damaged (%s), and is skipped.", path, number, error)
    return records
