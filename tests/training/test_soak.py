"""A long run with everything going wrong."""

import random
import statistics
import time

import psutil
import pytest
from safetensors.torch import load_file

from tests.training.jobs import assert_finite, wait_until

STEPS, KILLS = 2000, 10
UNDISTURBED_FROM = 1200  # the rest is one life of the processes, long enough to show a leak


@pytest.mark.slow
def test_soak(place):
    rng = random.Random(0)
    poisoned = rng.sample(range(2 * STEPS), 2 * STEPS // 20)
    kinds = ["nan_output", "nan_gradient", "nan_proposals"]
    faults = [{"do": kind, "samples": poisoned[index :: len(kinds)]} for index, kind in enumerate(kinds)]
    settings = [f"train.steps={STEPS}", "train.checkpoint_every=25", "train.log_every=10", "train.optimizer=muon"]

    def reached():
        return max(place.steps(), default=0)

    for step in sorted(rng.sample(range(10, UNDISTURBED_FROM, 10), KILLS)):
        job = place.start(*settings, ranks=2, faults=faults)
        wait_until(lambda: "Training from" in job.output and reached() >= step, f"step {step}")  # noqa: B023
        time.sleep(rng.uniform(0, 1))
        psutil.Process(rng.choice(job.pids)).kill()
        assert 0 not in job.wait().codes

    job, megabytes = place.start(*settings, ranks=2, faults=faults), []
    for step in range(UNDISTURBED_FROM + 100, STEPS, 20):
        wait_until(lambda: reached() >= step, f"step {step}")  # noqa: B023
        megabytes.append(max(psutil.Process(pid).memory_info().rss for pid in job.pids) / 2**20)
    job.wait().expect().says("identical on all 2 ranks")

    early, late = statistics.median(megabytes[:5]), statistics.median(megabytes[-5:])
    print(f"{len(place.events('skipped_step'))} steps skipped; a rank went from {early:.0f} MB to {late:.0f} MB")
    assert late < 1.02 * early
    assert place.steps() == list(range(10, STEPS + 1, 10))
    assert {event["step"] for event in place.events("skipped_step")} == {number // 2 + 1 for number in poisoned}
    assert place.lines()[-1]["loss"] < place.lines()[0]["loss"] / 2
    assert_finite(place.state() | load_file(place.run / "model.safetensors"))
