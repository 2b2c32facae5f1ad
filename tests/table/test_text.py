"""Text that holds numbers or dates, and categories that are spelled in several ways."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import orca
from orca.data._local import LocalXShards
from orca.errors import DataError
from orca.table import Calendar, Categorical, CategoryList, TableEncoder
from tests.table.tables import as_frame, learnt, stacked, table_estimator

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
AMOUNTS = np.random.default_rng(0).uniform(-50, 1000, 200).round(2)
TIMES = pd.Series(pd.date_range("2024-01-01", periods=200, freq="31h"))


def encode(values, new=None, kind=None, min_count=1):
    encoder = TableEncoder(kind and {"c": kind}, min_count=min_count).fit(pa.table({"c": values}))
    return encoder.transform(pa.table({"c": values if new is None else new})).to_pydict()


def ids(values, new, min_count=1):
    return [row[0] for row in encode(values, new, Categorical(), min_count)["categories"]]


@pytest.mark.parametrize(
    ("typed", "texts"),
    [
        (AMOUNTS.tolist(), [f" {each}" for each in AMOUNTS]),
        (AMOUNTS.tolist(), [f"{each:e}" for each in AMOUNTS]),
        ([n % 70 for n in range(200)], [str(n % 70) for n in range(200)]),
        (list(TIMES), list(TIMES.astype(str))),
        (list(TIMES), list(TIMES.dt.strftime("%Y-%m-%dT%H:%M:%S.250Z"))),
        (list(TIMES.dt.date), list(TIMES.dt.strftime("%Y/%m/%d"))),
    ],
)
def test_text_is_encoded_as_the_typed_column_is(typed, texts):
    typed = [*typed, None, None, None, None]
    texts = [*texts, None, "", "NA", "null"]
    assert encode(texts) == encode(typed)
    assert encode(texts, new=typed) == encode(typed)


@pytest.mark.parametrize(
    "values",
    [
        [f"{number * 250:05}" for number in range(100)],
        [f"{10**17 + number}" for number in range(100)],
        [f"+4915100000{number}" for number in range(100)],
        [f"10.0.{number}.1" for number in range(100)],
        [f"192.168.{100 + number}.108" for number in range(100)],
        [f"1.{number}.0" for number in range(100)],
        ["NA", "EU", "-"],
        ["NA", "-"],
    ],
)
def test_codes_stay_categories(values):
    encoder = TableEncoder().fit(pa.table({"c": values * 5}))
    assert set(encoder.vocabulary("c")) == set(values)


def test_a_named_kind_a_shared_vocabulary_and_a_pandas_category_are_obeyed():
    digits = ["1", "2", "3"] * 5
    frame = pd.DataFrame({"a": digits, "b": digits, "c": pd.Categorical(digits)})
    frame["seen"] = [["1"]] * 15
    encoder = TableEncoder({"a": Categorical(), "seen": CategoryList(1, share="b")}).fit(frame)
    assert encoder.cardinalities == [5, 5, 5]


@pytest.mark.parametrize(
    "texts",
    [
        [f"{each * 10:,.2f}" for each in AMOUNTS],
        [f"{each}".replace(".", ",") for each in AMOUNTS],
        [f"${each}" for each in AMOUNTS],
        [*map(str, AMOUNTS), "refused"],
        list(TIMES.dt.strftime("%d/%m/%Y")),
        list(TIMES.dt.strftime("%b %d, %Y")),
        [*TIMES.astype(str), "0000-00-00"],
    ],
)
def test_text_whose_meaning_is_in_doubt_is_refused(texts):
    with pytest.raises(DataError, match=r"'c' is text that reads as.*Convert it.*Categorical"):
        encode(texts)


@pytest.mark.parametrize("texts", [list(map(str, range(1, 60))), ["3.1", "3.10", "3.2"]])
def test_numbers_that_repeat_as_ids_do_stay_categories(texts):
    with pytest.warns(UserWarning, match="is encoded as categories"):
        encoder = TableEncoder().fit(pa.table({"c": texts * 6}))
    assert set(encoder.vocabulary("c")) == set(texts)


@pytest.mark.parametrize(
    ("texts", "doubt"),
    [
        ([*map(str, range(100)), *["7"] * 100], "a quantity or an id"),
        (["950", "12", "1.200", "30.500"], "may group thousands"),
    ],
)
def test_numbers_that_two_readings_fit_are_refused(texts, doubt):
    with pytest.raises(DataError, match=doubt):
        encode(texts, min_count=5)


@pytest.mark.parametrize("last", ["7", "007"])
def test_all_rows_decide_how_text_is_read_in_any_order(last):
    pieces = [[str(number % 100) for number in range(200)], ["", None], [last]]
    # Batches of different schemas are never joined, so each is looked at by itself.
    shards = [pa.record_batch([each], ["c"], metadata={"n": str(len(each))}) for each in pieces]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no value that occurs 5 times")  # As a code, none does.
        forwards = TableEncoder().fit(LocalXShards(shards))
        backwards = TableEncoder().fit(LocalXShards(shards[::-1]))
    assert learnt(forwards) == learnt(backwards)
    assert forwards.describe().kind[0] == {"7": "Numeric", "007": "Categorical"}[last]


def test_a_time_is_read_alike_whether_or_not_other_rows_have_an_offset():
    texts = ["2024-02-01 09:00:00+01:00", "2024-02-01 09:00", "2024-07-01T09:00:00Z"]
    found = encode(list(TIMES.astype(str)), texts, Calendar("America/New_York"))
    assert [row[-1] - 1 for row in found["categories"]] == [3, 9, 5]


def test_a_value_takes_the_id_of_the_one_that_it_differs_from_only_in_spelling():
    known = ["Zo\u00eb"] * 4 + ["New York"] * 3 + ["Stra\u00dfe"] * 2 + ["(0.5, 30]"]
    new = ["ZOE\u0308", " new\u00a0 york\t", "STRASSE", "(0.5, 30.0]", "Zoe", "NewYork", None]
    assert ids(known, new) == [2, 3, 4, 5, 1, 1, 0]
    assert ids(known, new * 9) == [2, 3, 4, 5, 1, 1, 0] * 9
    assert ids(["pro"] * 5 + ["PRO"], ["PRO"], min_count=5) == [2]
    assert encode([["a", "b"]], [["B", " a"]])["c"] == [[3, 2]]


def test_a_difference_that_tells_known_values_apart_is_kept():
    assert ids(["mW", "MW", "kg"], ["Mw", "KG", " kg", "mW "]) == [1, 1, 3, 4]
    assert ids([" a", "a", "b"], ["a ", "b ", "B", " A"]) == [1, 1, 4, 2]


def test_predict_and_an_export_read_text_as_training_did(tmp_path):
    plan = np.resize(["free", "pro"], 200)
    frame = pd.DataFrame({"amount": AMOUNTS.astype(str), "at": TIMES.astype(str), "plan": plan})
    est = table_estimator()
    est.fit(frame.assign(y=AMOUNTS > 500), label_cols="y")
    expected = stacked(as_frame(est.predict(frame)).probability)
    model = orca.load_model(est.export(tmp_path / "model"))
    other = frame.assign(amount=AMOUNTS, at=TIMES, plan=frame.plan.str.upper() + " ")
    for found in as_frame(est.predict(other)), model.predict(other), model.predict(frame):
        np.testing.assert_allclose(stacked(found.probability), expected, atol=1e-6)
    one = model.predict(other.iloc[0].to_dict())["probability"]
    np.testing.assert_allclose(one, expected[0], atol=1e-6)
    assert model.predict({"amount": None, "at": None, "plan": None})["probability"]
    with pytest.raises(DataError, match="'amount' holds text that is not a number"):
        model.predict({"amount": "much", "at": None, "plan": "pro"})
