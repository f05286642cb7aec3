import json
import shutil
from pathlib import Path

import pytest

RELEASE = Path(__file__).parent / "0.1.0"


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Work in a copy of what the release wrote, as a user does who upgrades."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "work"))


def expected(name):
    return json.loads((RELEASE / "expected" / name).read_text())
