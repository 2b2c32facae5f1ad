"""A seeded run gives the weights and the history that it gave in each release."""

import functools

import pytest

from tests.released.recordings import RELEASES, assert_matches, read, tolerance_for
from tests.released.runs import RUNS

CASES = [
    pytest.param(release, name, marks=[pytest.mark.cluster] * RUNS[name].on_cluster)
    for release in RELEASES
    for name in read(release, "runs")
]


@functools.cache
def outcome_of(name):
    """Run once for all releases."""
    run = RUNS[name]
    return run.function(run.workers)


@pytest.mark.parametrize(("release", "name"), CASES)
def test_a_seeded_run_gives_what_it_gave(release, name):
    tolerance = tolerance_for(release, RUNS[name].precision)
    assert_matches(outcome_of(name), read(release, "runs")[name], tolerance)
