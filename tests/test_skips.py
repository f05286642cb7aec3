import pytest

pytest_plugins = ["pytester"]
TESTS = """
import pytest
from tests.conftest import assets

def test_assets(assets): pass
def test_mpi(): pytest.skip("It was built without MPI")
def test_browser(): pytest.skip("Chromium is not installed")

@pytest.mark.skipif(True, reason="needs a GPU")
def test_gpu(): pass
"""


@pytest.mark.parametrize(("ci", "outcomes"), [("", {"skipped": 5}), ("true", {"skipped": 1, "failed": 2, "errors": 2})])
def test_in_ci_only_a_missing_gpu_is_a_reason_to_skip(pytester, monkeypatch, ci, outcomes):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("UPSNET_TEST_ASSETS", raising=False)
    pytester.makeconftest("from tests.conftest import pytest_make_collect_report, pytest_runtest_makereport")
    pytester.makepyfile(test_some=TESTS, test_module="import pytest; pytest.importorskip('horovod_that_is_missing')")
    pytester.runpytest_inprocess("--continue-on-collection-errors").assert_outcomes(**outcomes)
