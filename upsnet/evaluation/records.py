"""The names of an evaluation's files, and the reading of its JSON records."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from upsnet.errors import InputError
from upsnet.storage.integrity import parse_record, with_checksum
from upsnet.storage.migrations import current_version, migrate

log = logging.getLogger(__name__)

METRICS_JSON = "metrics.json"
INSTANCES_JSON = "instances.json"
EXAMPLES_JSON = "examples.json"
ANALYSIS_JSON = "analysis.json"
SUBMISSION = "submission.zip"
REPORT = "report.html"

Record = dict[str, Any]


class DamagedResults(InputError):
    """A result file that is not what was written."""


def as_stored(content: Mapping[str, Any]) -> Record:
    """The content with its format version and its checksum, as a result file holds it."""
    return with_checksum({"format_version": current_version("results"), **content})


def as_text(record: Record, indent: int | None = 2) -> str:
    return json.dumps(record, indent=indent) + "\n"


def read_record(path: Path) -> Record | None:
    """A result file in today's format, or None if it is absent. Raises `DamagedResults`."""
    if not path.is_file():
        return None
    try:
        record = parse_record(path.read_bytes())
        if "format_version" not in record:
            raise ValueError("it states no format version")
    except ValueError as error:
        raise DamagedResults(f"{path} is damaged ({error}). `upsnet eval` writes it again.") from error
    return migrate("results", record, path)


def read_if_sound(path: Path, *, warn: bool = True) -> Record | None:
    """As `read_record`, but a damaged file is named in the log and counts as absent."""
    try:
        return read_record(path)
    except DamagedResults as error:
        log.log(logging.WARNING if warn else logging.DEBUG, "%s", error)
        return None
