import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def assets():
    """The folder of real data, parity cases and reference tools."""
    folder = os.environ.get("UPSNET_TEST_ASSETS")
    if not folder or not Path(folder).is_dir():
        pytest.skip("UPSNET_TEST_ASSETS does not name the folder of test data")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_index_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UPSNET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
