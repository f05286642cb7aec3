"""Filling the pages' templates, so that a page needs no other file and users' text stays text."""

import base64
import logging
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from upsnet import __version__
from upsnet.evaluation.metrics import percent

log = logging.getLogger(__name__)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("upsnet.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["percent"] = percent
    return environment


def fill_template(template: str, **values: Any) -> str:
    """Return a page as text, with every value escaped."""
    page = _environment().get_template(template).render(version=__version__, **values)
    return page.encode(errors="replace").decode()  # a file name that is not UTF-8 reaches here with lone surrogates


def picture_url(path: Path, checksum: int | None) -> str | None:
    """Return a JPEG file as a data URL, or None if it is absent or does not have this checksum."""
    if not path.is_file():
        return None
    content = path.read_bytes()
    if checksum != zlib.crc32(content):
        log.warning("%s is damaged, so the report leaves it out. `upsnet eval` writes it again.", path)
        return None
    return jpeg_url(content)


def jpeg_url(content: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(content).decode()
