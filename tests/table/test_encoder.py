"""The encoder by itself, against NumPy, pandas and counting by hand."""

import collections
import datetime
import decimal
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.preprocessing import RobustScaler

from orca._arrow import hashing
from orca.data._local import LocalXShards
from orca.errors import DataError
from orca.table import (
    Calendar,
    Categorical,
    CategoryList,
    Hashed,
    Numeric,
    Passthrough,
    TableEncoder,
    TableInput,
)
from tests.table.tables import customers, learnt, stacked

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def encoded(values, kind=None, new=None, **options):
    def table(cells):
        return pa.table({"c": cells})

    encoder = TableEncoder(kind and {"c": kind}, **{"min_count": 1, **options}).fit(table(values))
    return encoder.transform(table(values if new is None else new)).to_pydict()


def test_numbers_are_scaled_as_by_robust_scaler_then_clipped_and_gaps_are_flagged():
    values = np.random.default_rng(0).lognormal(size=501)
    scaled = RobustScaler().fit_transform(values[:, None])[:, 0]
    found = np.array(encoded([*values, None, np.nan, np.inf, -np.inf])["numbers"])
    np.testing.assert_allclose(found[:501, 0], scaled / np.sqrt(1 + scaled**2 / 9), 1e-6)
    assert not found[:501, 1].any() and found[501:].tolist() == [[0, 1]] * 4


@pytest.mark.parametrize(
    ("values", "first", "last"),
    [
        ([7.0] * 5, 0, 0),
        ([0] * 9 + [4], 0, 2),  # By half the range.
        ([decimal.Decimal(f"{n}.25") for n in range(5)], -1, 1),
        ([2**62 + n * 2**20 for n in range(5)], -1, 1),
        (pa.array([2**64 - 1 - n * 2**20 for n in range(5)], pa.uint64()), 1, -1),
        ([datetime.timedelta(n) for n in range(5)], -1, 1),
        ([-1.7e308, 0, 1.7e308], -1, 1),
    ],
)
def test_awkward_numbers_simply_work(values, first, last):
    found, expected = np.array(encoded(values)["numbers"]), np.array([first, last])
    np.testing.assert_allclose(found[[0, -1], 0], expected / np.sqrt(1 + expected**2 / 9), 1e-6)


@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_statistics_of_many_values_are_close_and_the_same_in_any_order(offset):
    random = np.random.default_rng(1)
    values = random.normal(offset, 3, 100_000)
    cut = pa.chunked_array(np.split(random.permutation(values), [5, 30_000, 30_001]))
    # Batches of different schemas are never joined, so each is summed up by itself.
    shards = [pa.record_batch([c], ["c"], metadata={"n": str(len(c))}) for c in cut.chunks]
    whole = TableEncoder().fit(pa.table({"c": values}))
    assert learnt(TableEncoder().fit(LocalXShards(shards))) == learnt(whole)
    found, (low, median, high) = whole.describe().iloc[0], np.percentile(values, [25, 50, 75])
    assert [found["median"], found["scale"]] == pytest.approx([median, high - low], abs=1e-3)
    assert [found["min"], found["max"]] == [values.min(), values.max()]


def test_ids_go_by_falling_count_and_then_by_value():
    values = ["b"] * 3 + ["a"] * 3 + [""] * 4 + ["z"] * 2 + ["once", None]
    new = ["", "a", "b", "z", "once", "new", None]
    assert encoded(values, new=new, min_count=2)["categories"] == [
        [n] for n in (2, 3, 4, 5, 1, 1, 0)
    ]
    capped = Categorical(max_categories=2)
    assert encoded(values, capped, new)["categories"] == [[n] for n in (2, 3, 1, 1, 1, 1, 0)]


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        ([2**63 - 1, 2**63 - 2, 2**63 - 2], [2**63 - 2, 2**63 - 1, 2**63 - 3]),
        (pa.array([7, 9, 9], pa.int16()), [9.0, 7.0, 7.5]),
        ([0.5, -0.0, 0.0], [0, 0.5, 1]),
        (np.float32([0.1, 0.7, 0.7]), [0.7, 0.1, 0.2]),
        ([0.1, 0.7, 0.7], np.float32([0.7, 0.1, 0.2])),
        (
            [decimal.Decimal(10**30 + n) for n in (1, 2, 2)],
            [decimal.Decimal(10**30 + n) for n in (2, 1, 3)],
        ),
        (
            pa.array(["x", "y", "y"]).dictionary_encode(),
            pa.array(["y", "x", "z"], pa.large_string()),
        ),
    ],
)
def test_a_category_keeps_its_id_in_another_type_of_its_family(fitted, new):
    assert encoded(fitted, Categorical(), new)["categories"] == [[2], [3], [1]]


def test_pandas_categories_are_categories_even_of_numbers():
    encoder = TableEncoder().fit(pd.DataFrame({"zip": pd.Categorical([10001] * 5 + [94103] * 6)}))
    assert encoder.vocabulary("zip") == {94103: 2, 10001: 3}


def test_ids_that_floats_have_rounded_are_refused():
    with pytest.raises(DataError, match=r"'c'.*rounded an id.*Int64"):
        encoded([2**60 + 1, 2**60 + 2], Categorical(), [float(2**60), None])


def test_hashes_never_change():
    def mix(number):
        number = (number + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            number = (number ^ number >> shift) * factor % 2**64
        return number ^ number >> 31

    def of_text(text):
        total = sum(byte * (mix(place) | 1) for place, byte in enumerate(text.encode()))
        return mix((mix(total % 2**64) + len(text.encode())) % 2**64)

    texts = ["", "a", "ab", "ba", "Zoë", "x" * 300_000]
    assert hashing.of_values(pa.array(["cut", *texts])[1:]).tolist() == list(map(of_text, texts))
    found = encoded([*texts, None], Hashed(1000))["categories"]
    assert found == [[of_text(text) % 1000 + 1] for text in texts] + [[0]]
    assert encoded([5, -1], Hashed(7))["categories"] == [[mix(n) % 7 + 1] for n in (5, 2**64 - 1)]


def test_the_calendar_is_that_of_the_stored_zone():
    times = pd.Series(pd.date_range("1969-11-01", "2025-03-10", 500, tz="UTC").floor("s"))
    encoder = TableEncoder({"t": Calendar("America/New_York")}).fit(pd.DataFrame({"t": times}))
    local = times.dt.tz_convert("America/New_York").dt
    leap = [
        datetime.date(2024, m, d).timetuple().tm_yday
        for m, d in zip(local.month, local.day, strict=True)
    ]
    expected = np.column_stack([local.month, local.day, local.weekday + 1, leap, local.hour + 1])
    for same in times, times.dt.tz_convert("Asia/Tokyo"), local.tz_localize(None):
        found = encoder.transform(pd.DataFrame({"t": same}))
        np.testing.assert_array_equal(stacked(found.categories), expected)
        assert (np.diff(stacked(found.numbers)[:, 0]) > 0).all()
    assert encoder.cardinalities == [13, 32, 8, 367, 25]
    assert Calendar("GMT+8").zone == "+08:00"
    with pytest.raises(ValueError, match="no time zone 'Mars'"):
        Calendar("Mars")


def test_text_is_read_as_numbers_or_dates_on_request():
    dates = [datetime.datetime(2026, 3, day) for day in (1, 2, 9)]
    assert encoded([f"{each:%F}" for each in dates] + [""], Calendar()) == encoded([*dates, None])
    assert encoded([" 1.5", "2", "", "7e1"], Numeric()) == encoded([1.5, 2, None, 70])
    with pytest.raises(DataError, match=r"'c' holds text that is not a number.*1,5"):
        encoded(["1,5", "2"], Numeric())
    with pytest.raises(DataError, match=r"'c' holds text that is not a time.*01/02/2024"):
        encoded(["01/02/2024"], Calendar())


def test_a_list_keeps_its_last_ids_and_shares_a_vocabulary_counted_over_both():
    table = pa.table({"seen": [[1, 2, 3, 3], [], None, [None, 3]], "item": [2, 2, 2, 9]})
    kinds = {"seen": CategoryList(3, share="item"), "item": Categorical(min_count=2)}
    encoder = TableEncoder(kinds).fit(table)
    assert encoder.vocabulary("seen") == encoder.vocabulary("item") == {2: 2, 3: 3}
    found = encoder.transform(table).to_pydict()
    assert found["seen"] == [[2, 3, 3], [0, 0, 0], [0, 0, 0], [0, 3, 0]]
    assert found["categories"] == [[2], [2], [2], [1]] and found["numbers"] == [[]] * 4


def test_transform_gives_the_same_for_pandas_and_arrow_and_keeps_the_other_columns():
    frame = customers().rename(columns={"age": "a.b", "plan": "the `plan`"}).iloc[::-1]
    frame["vector"] = [[1.0, 2.0]] * len(frame)
    encoder = TableEncoder().fit(frame, label_cols="Churned")
    assert list(encoder.describe().kind) == [
        "Numeric",
        "Categorical",
        "Calendar",
        "CategoryList",
        "Passthrough",
    ]
    plans = collections.Counter(frame["the `plan`"].dropna()).most_common()
    assert list(encoder.vocabulary("the `plan`")) == [plan for plan, _ in plans]
    found, table = encoder.transform(frame), pa.Table.from_pandas(frame, preserve_index=False)
    assert list(found) == ["churned", "vector", "numbers", "categories", "tags"]
    assert found.index.equals(frame.index)
    again = pickle.loads(pickle.dumps(encoder)).transform(table).to_pydict()
    assert again == {name: stacked(found[name]).tolist() for name in found}
    assert len(encoder.transform(frame[:0])) == len(encoder.transform(table[:0])) == 0


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([None] * 30, "has no value"),
        ([np.nan] * 30, "has no value"),
        (["1,234.50", "12", "7.5", "8", "-3"] * 9 + ["many"], "reads as numbers.*beside 'many'"),
        (["10001", "94103"] * 9, r"numbers that repeat.*as categories.*Numeric\(\)"),
        ([str(10001 + 7 * n) for n in range(30)], r"all have the same length.*Categorical\(\)"),
        (["1/2/2026", "3 Mar 2026"] * 9, "reads as dates"),
        ([f"user-{n}" for n in range(30)], "a different value in nearly every row"),
        (list(range(9000)), "a different whole number in nearly every row"),
        (["New York"] * 9 + ["new\u00a0york."], "values 'New York' and .* differ only in how"),
        (list("aabbcc"), "no value that occurs 5 times"),
    ],
)
def test_a_column_that_looks_wrong_is_warned_of(values, message):
    with pytest.warns(UserWarning, match=f"Column 'c' .*{message}"):
        encoded(values, min_count=5)


def test_a_column_that_is_mostly_unseen_is_warned_of():
    with pytest.warns(UserWarning, match="Most values of column 'c' are unseen"):
        encoded(["pro", "free"] * 9, new=["team", "trial", "pro"] * 9)


@pytest.mark.parametrize(
    ("values", "kind", "new", "message"),
    [
        ([{"a": 1}], None, None, r'no kind for.*"c.a"'),
        ([b"x"], None, None, "no kind for"),
        ([1], Calendar(), None, "takes times or text"),
        ([1, 2], None, ["1"], r"held numbers \(int64\).*now holds text"),
        (["a", "a"], None, [1], "held text.*now holds numbers"),
        ([[1.0]], Passthrough(), [[1.0, 2.0]], r"shape \(1,\)"),
        (["a"], Categorical(share="d"), None, "'d', which is not among the features"),
    ],
)
def test_a_bad_column_is_refused_by_name(values, kind, new, message):
    with pytest.raises(DataError, match=message):
        encoded(values, kind, new)


def test_a_column_of_nulls_has_no_type_and_a_missing_one_is_named():
    assert encoded(["a", "a"], new=[np.nan])["categories"] == [[0]]
    with pytest.raises(DataError, match="no column 'age'"):
        TableEncoder().fit(customers()).transform(customers().drop(columns="age"))
    with pytest.raises(ValueError, match="not fitted"):
        TableEncoder().transform(customers())
    mixed = LocalXShards([pd.DataFrame({"c": [1]}), pd.DataFrame({"c": ["a"]})])
    with pytest.raises(DataError, match="'c' is of type int64 in some rows and string"):
        TableEncoder().fit(mixed)


def test_zoned_times_stand_for_dates_only_where_their_day_is_beyond_doubt():
    days = pd.Series(pd.date_range("2024-01-01", periods=9))
    dates, tokyo = pd.DataFrame({"t": days.dt.date}), days.dt.tz_localize("Asia/Tokyo")
    with pytest.raises(DataError, match=r"'t' held dates.*depends on the zone"):
        TableEncoder().fit(dates).transform(pd.DataFrame({"t": tokyo}))
    encoder = TableEncoder({"t": Calendar("Asia/Tokyo")}).fit(dates)
    wanted = stacked(encoder.transform(dates).categories)
    for times in (
        tokyo,
        tokyo.dt.tz_convert("UTC"),
        (tokyo + pd.Timedelta("5h")).dt.tz_convert("UTC"),
    ):
        found = stacked(encoder.transform(pd.DataFrame({"t": times})).categories)
        np.testing.assert_array_equal(found, wanted)


def test_the_column_that_reset_index_leaves_is_refused_unless_it_is_named():
    frame = pd.DataFrame({"x": np.linspace(0, 1, 50)}).reset_index()
    with pytest.raises(DataError, match="'index' numbers the rows"):
        TableEncoder().fit(frame)
    assert TableEncoder({"index": Numeric()}).fit(frame).num_numbers == 4
    assert TableEncoder().fit(frame.assign(index=frame["index"] % 7)).num_numbers == 4


def test_sizes_that_no_memory_holds_are_refused_by_name():
    with pytest.raises(ValueError, match=r"Hashed takes at most.*2,000,000,000"):
        Hashed(2_000_000_000)
    with pytest.raises(ValueError, match=r"CategoryList takes a length of at most.*100,000,000"):
        CategoryList(100_000_000)
    with pytest.raises(DataError, match=r"column 'c' as CategoryList\(1000000\) would take"):
        encoded(pa.array([["a"]] * 500_000), CategoryList(1_000_000))
    names = [f"c{number}" for number in range(200)]
    encoder = TableEncoder(dict.fromkeys(names, Hashed(10**9)))
    encoder.fit(pa.table(dict.fromkeys(names, ("a",))))
    with pytest.raises(DataError, match=r"column 'c0' has 1,000,000,001 as Hashed"):
        TableInput(encoder)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1.5, 2.5], None),
        (["a", "b"], None),
        (["a", "b"], Hashed(5)),
        ([["a"], ["b"]], None),
        ([datetime.date(2026, 1, 1), datetime.date(2026, 1, 2)], None),
    ],
)
def test_a_column_that_turns_wholly_null_is_warned_of(values, kind):
    with pytest.warns(UserWarning, match="'c' is null in every row"):
        encoded(values, kind, new=[None] * 3)
    # Any warning would fail these: one row, some nulls, and a column that is usually null.
    encoded(values, kind, new=[None])
    encoded(values, kind, new=[None] * 30 + values)
    encoded(values + [None] * 98, kind, new=[None] * 30)
