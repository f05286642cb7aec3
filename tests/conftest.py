import os
import re
from pathlib import Path

import pytest

# What `.ci/run` provides, as the reason of a skip names it.
PROVIDED = re.compile(r"UPSNET_TEST_ASSETS|\bMPI\b|mpirun|mpi4py|horovod|chrom|browser|cmake", re.IGNORECASE)


def fail_if_provided(report):
    """In CI, a skip for something that should be there is a failure: a green run must mean that the test ran."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if PROVIDED.search(reason) and "GPU" not in reason:
            report.outcome, report.longrepr = "failed", f"This must run in CI. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    # Tests of odd names log lone surrogates, which a worker could not send to the main process.
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return fail_if_provided(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_provided((yield))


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
