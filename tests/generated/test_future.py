"""Nothing comes from the future: the rows after a cut change nothing that is learnt."""

import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import strategies as st

from orca._arrow.transport.store import RowStore
from orca._batches.feeds.cutting import Rechunker
from orca._batches.feeds.dataset import Dataset
from orca.data import Latest
from orca.table import Categorical, Hashed, TableEncoder
from tests.generated.harness import RIGHT, explore, flag, one_of, orcas_warnings, seeds
from tests.support import assert_same_weights
from tests.table.tables import table_estimator

ROWS = 240
SINCE = "2026-03-22"
KINDS = {"zip": Categorical(), "user": Hashed(16)}


def draw_table(random, classifies, is_sorted):
    days = random.integers(30, size=ROWS)
    return pd.DataFrame(
        {
            "day": pd.Timestamp("2026-03-01")
            + pd.to_timedelta(np.sort(days) if is_sorted else days, "D"),
            "price": random.lognormal(size=ROWS),
            "count": random.integers(9, size=ROWS),
            "zip": random.integers(5, size=ROWS) * 7,
            "user": random.integers(10**6, size=ROWS),
            "shop": random.choice(["north", "south", "east"], ROWS),
            "code": random.choice(["1.5", "2.25", "7"], ROWS),
            "tags": [["a", "b", "c"][:size] for size in random.integers(4, size=ROWS)],
            "y": random.choice(["yes", "no"], ROWS) if classifies else random.normal(size=ROWS),
        }
    )


def other_labels(rows, random):
    if rows.y.dtype == object:
        return {"y": random.choice(["no", "a new class"], len(rows))}
    return {"y": rows.y * 1e6 + 1e9}


# Each gives new values for some columns of the later rows.
CHANGES = {
    "other values": lambda rows, random: {"price": -rows.price, "shop": "north", "code": "007"},
    "new categories": lambda rows, random: {"shop": random.choice(["west", "up"], len(rows))},
    "nulls": lambda rows, random: {"price": np.nan, "shop": None, "tags": None},
    "longer strings": lambda rows, random: {"shop": "far away " * 1000},
    "longer lists": lambda rows, random: {"tags": [list("defgh") * 20] * len(rows)},
    "huge numbers": lambda rows, random: {"price": 1e300},
    "int to float": lambda rows, random: {"count": 0.5, "zip": np.nan, "user": np.nan},
    "labels": other_labels,
}


def learn(table, latest, options, workers):
    """Return the model, and all else that a fit has learnt or reported of its training."""
    with table_estimator(workers, encoder=TableEncoder(KINDS), **options) as est, orcas_warnings():
        history = est.fit(table, 2, 128, label_cols="y", validation_data=latest)
        figures = [{k: v for k, v in e.items() if not k.startswith("val_")} for e in history]
        encoding = est._driver.state.recipe.encoding
        columns = [{**vars(column), "type": None} for column in encoding.fitted]
        known = {name: each.values.to_pylist() for name, each in encoding.vocabularies.items()}
        return est.get_model(), (figures, est.classes, repr(columns), known, encoding.labels)


@pytest.mark.parametrize(("workers", "cases"), [(1, 6), (2, 2)])
def test_later_rows_change_nothing_that_is_learnt(workers, cases):
    def check(draw):
        random = np.random.default_rng(draw(seeds, "values"))
        task = one_of(draw, "task", "classification", "regression")
        table = draw_table(random, task == "classification", flag(draw, "sorted"))
        later = table[table.day >= SINCE]
        names = list(CHANGES)
        kept = draw(st.sets(st.sampled_from(names), max_size=len(names) - 1), "left as they are")
        for name in names:
            if name not in kept:
                later = later.assign(**CHANGES[name](later, random))
        changed = pd.concat([table[table.day < SINCE], later]).sort_index()
        latest = Latest("day", since=SINCE, gap=one_of(draw, "gap", None, "2D"))
        options = {"task": task, "worker_memory": one_of(draw, "memory", 20_000, None)}
        model, rest = learn(table, latest, options, workers)
        other_model, other_rest = learn(changed, latest, options, workers)
        assert other_rest == rest
        assert_same_weights(other_model, model, 0)
        return RIGHT

    explore(check, cases, right=1)


def test_the_stored_chunks_do_not_show_how_the_rows_arrived():
    """Rows beyond memory are shuffled in blocks, which follow the chunks."""
    texts = ["x" * (row % 2000) for row in range(8000)]

    def chunks(later_text, bounds):
        rows = pa.record_batch([pa.array([*texts, later_text])], ["text"])
        dataset = Dataset(RowStore(1 << 30), [], 0.0)
        writer = Rechunker(dataset)
        for start, end in itertools.pairwise([0, *sorted(bounds), len(texts)]):
            writer.add(rows[start:end])
        writer.flush()
        assert pa.Table.from_batches(dataset.read())["text"].to_pylist() == texts
        return [(chunk.rows, chunk.size) for chunk in dataset.chunks]

    expected = chunks("x", [])
    assert len(expected) > 4

    def check(draw):
        bounds = draw(st.lists(st.integers(0, len(texts)), max_size=6), "bounds")
        assert chunks(one_of(draw, "later", None, "y" * 100), bounds) == expected
        return RIGHT

    explore(check, 10, right=1)
