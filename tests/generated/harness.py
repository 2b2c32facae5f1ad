"""Runs a check on drawn cases, and counts how each ended. ``scripts/explore.py`` runs many more."""

import collections
import contextlib
import json
import math
import os
import warnings
import zlib

import hypothesis
from hypothesis import strategies as st

SEED = int(os.environ.get("EXPLORE_SEED", 0))
SCALE = int(os.environ.get("EXPLORE_SCALE", 1))
# Lower in a run without --all.
SHARE_OF_CASES = 1.0
RIGHT = "right"
workers = st.sampled_from([1, 2, 3])
seeds = st.integers(0, 2**16)


def explore(check, cases, right=0.5):
    """``check(draw)`` returns RIGHT or a stated reason, and at least that share must be right."""
    outcomes = collections.Counter()
    name = os.environ["PYTEST_CURRENT_TEST"].partition(" ")[0]

    @hypothesis.seed(zlib.crc32(f"{SEED} {name}".encode()))
    @hypothesis.settings(
        max_examples=math.ceil(cases * SCALE * SHARE_OF_CASES),
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[
            hypothesis.Phase.generate,
            *[hypothesis.Phase.shrink] * ("EXPLORE_SHRINK" in os.environ),
        ],
        report_multiple_bugs=False,
    )
    @hypothesis.given(st.data())
    def run(data):
        outcomes[check(lambda strategy, label: data.draw(strategy, label=label))] += 1

    run()
    if path := os.environ.get("EXPLORE_COUNTS"):
        with open(path, "a") as file:
            print(json.dumps({"test": name, "outcomes": outcomes}), file=file)
    assert outcomes[RIGHT] >= right * outcomes.total(), outcomes


def one_of(draw, label, *choices):
    return draw(st.sampled_from(choices), label)


def flag(draw, label):
    return draw(st.booleans(), label)


@contextlib.contextmanager
def orcas_warnings():
    """Give a list that holds the texts of the block's warnings afterwards."""
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", category=UserWarning, module="tests")
        yield said
    said += [str(each.message) for each in caught]
