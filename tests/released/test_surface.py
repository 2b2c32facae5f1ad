"""Every public name of a release still exists, and takes the calls that it took."""

import json

import pytest

from tests.released import surface
from tests.released.recordings import HERE


def test_the_public_names_take_the_calls_that_they_took(release):
    recorded = json.loads((HERE / release / "surface.json").read_text())
    now, problems = surface.describe(recorded), []
    for owner, lines in recorded.items():
        if owner not in now:
            problems.append(f"{owner} is gone")
            continue
        for name, line in lines.items():
            today = now[owner].get(name)
            found = ["is gone"] if today is None else surface.breaks(line, today)
            problems += [f"{owner}: {name} {each}" for each in found]
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("today", "problems"),
    [
        ("function (a, b=1, *, c='x', **rest)", []),
        ("function (a=0, b=1, c='x', d=None, *more, e=2, **others)", []),
        ("method (a, b=1, *, c='x', **rest)", ["needs an instance"]),
        ("function (a, d=0, b=1, *, c='x', **rest)", ["has moved b"]),
        ("function (a, *, b=1, c='x', **rest)", ["has moved b"]),
        ("function (a, /, b=1, *, c='x', **rest)", ["takes a by position only"]),
        ("function (a, b=2, *, c='x', **rest)", ["has changed the default of b from 1 to 2"]),
        ("function (a, b=1, **rest)", ["no longer takes c"]),
        ("function (a, b=1, *, c='x')", ["no longer takes any rest"]),
        ("function (a, b=1, *, c='x', d, **rest)", ["requires d, which is new"]),
        ("attribute", ["was function (a, b=1, *, c='x', **rest) and is attribute"]),
    ],
)
def test_only_a_change_that_can_break_a_call_counts(today, problems):
    assert list(surface.breaks("function (a, b=1, *, c='x', **rest)", today)) == problems
