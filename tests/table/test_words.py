"""Free text as hashed words: its ids, when it is the default, and the models that learn from it."""

import hashlib
import pickle
import tracemalloc
import unicodedata
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import CountVectorizer

import orca
from orca._arrow.encoding import characters
from orca.errors import DataError
from orca.learn.pytorch import Estimator
from orca.table import TableEncoder, Text
from orca.table._encoder import encoding_of
from tests.support import assert_same_weights
from tests.table.tables import SMALL, Shows, as_frame, learnt, reviews, stacked, table_estimator

RAW = reviews()
REVIEW = "Review Text"
LABEL = {"label_cols": "liked"}
PINNED = {
    "Don't buy it!": [7847, 26501, 127106, 187708, 252018, 502852, 586763, 605736, 735461],
    "Größe": [116595],
    "Việt": [12856],
    "Привет, мир": [123444, 194549, 814530],
    "很好吃": [30525, 76869, 151513, 360225, 847718],
    "おいしい": [32903, 118226, 174626, 850116, 966074, 1020360],
    "อร่อย": [5787, 105785, 201400, 286829, 472532, 853065],
    "किताब अच्छी": [29059, 253529, 547150],
    "좋아요": [84605],
    "مَرْحَبًا": [98242],
    "👍🏽❤️": [143043, 184979, 239450, 545242, 854848],
}


def table(texts):
    return pa.table({"text": texts})


def fitted(texts):
    return TableEncoder({"text": Text()}).fit(table(texts))


def bags(encoder, texts):
    lists = encoder.transform(table(texts))["text"].to_pylist()
    return [sorted(filter(None, each)) for each in lists]


def ids_of(*texts):
    return bags(fitted(list(texts)), list(texts))


def numbered(count, prefix="w"):
    return " ".join(f"{prefix}{number}" for number in range(count))


def test_the_ids_are_the_same_in_every_release():
    assert dict(zip(PINNED, ids_of(*PINNED), strict=True)) == PINNED


def test_every_character_is_read_alike_in_every_release():
    planes = [*range(0xD800), *range(0xE000, 0x21000), *range(0xE0000, 0xE0200)]
    codes = characters.folded("".join(map(chr, planes)))
    content = codes.tobytes() + characters.roles(codes).tobytes()
    assert hashlib.sha256(content).hexdigest()[:16] == "22cfb8316eda4a8e"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Too  SMALL.", "too\nsmall"),
        ("GRÖSSE", "Größe"),
        ("ΟΔΟΣ", "οδος"),
        ("İYİ IŞIK", "iyi \u0131ş\u0131k"),
        ("\uff27\uff4f\uff4f\uff44\uff01", "good!"),
        ("ｶﾞ", "ガ"),
        ("좋아요 Việt", unicodedata.normalize("NFD", "좋아요 Việt")),
        ("Việt", "Viê\N{COMBINING DOT BELOW}t"),
        ("don\u2019t", "don't"),
        ("un\N{SOFT HYPHEN}fit", "unfit"),
        ("❤️", "❤"),
        ("good good good", "good good"),
        ("a\0b", "a b"),
    ],
)
def test_texts_that_read_alike_get_the_same_ids(first, second):
    one, other = ids_of(first, second)
    assert one == other != []


@pytest.mark.parametrize(
    ("first", "second"),
    [("good", "good!"), ("ok 👍", "ok 👎"), ("a b", "b a"), ("ab", "ba"), ("कील", "कुल")],
)
def test_texts_that_read_differently_get_other_ids(first, second):
    one, other = ids_of(first, second)
    assert one != other


def test_a_rows_ids_do_not_depend_on_its_batch():
    texts = [*PINNED, None, "", " . ", "\N{COMBINING ACUTE ACCENT}x", "i", "\u0307", "a\0"]
    encoder = fitted(texts)
    alone = [bags(encoder, [each])[0] for each in texts]
    assert alone[len(PINNED) :][:3] == [[], [], []]
    many = pa.array(texts * 3000, pa.large_string())
    assert bags(encoder, many[5:]) == (alone * 3000)[5:]


def test_bytes_that_are_no_utf8_end_a_word():
    broken = pa.array([b"good\xe2\x82", b"\xacbad"]).view(pa.string())
    assert bags(fitted(["good"]), broken) == ids_of("good", "bad")


def test_the_rows_of_each_id_are_scikit_learns_document_frequencies():
    texts = [*RAW[REVIEW][:40], *RAW[REVIEW][:10]]
    counted = CountVectorizer(ngram_range=(1, 2), binary=True).fit_transform(texts)
    encoding = encoding_of(pickle.loads(pickle.dumps(fitted([*texts, None]))))
    assert encoding.list_sizes == {"text": 2**20}
    rows = encoding.rows_by_id(encoding.by_name["text"], 2**20)
    assert sorted(rows[rows > 0]) == sorted(counted.toarray().sum(0))


@pytest.mark.parametrize(
    ("words", "length"),
    [([3] * 50, 32), ([100] * 199 + [900], 199), ([1] * 96 + [200] * 4, 67), ([1500] * 9, 2048)],
)
def test_the_list_holds_most_texts_within_bounds(words, length):
    assert fitted(list(map(numbered, words))).describe()["length"][0] == length


def test_a_long_text_keeps_known_words_before_known_pairs_and_those_before_the_rest():
    known = numbered(20)
    encoder = fitted([known] + ["short"] * 200)
    (kept,) = bags(encoder, [f"{numbered(500, 'new')} {known}"])
    assert kept == ids_of(known)[0][:32]


def test_texts_that_lose_most_of_their_known_ids_are_reported():
    encoder = fitted([f"w{number} w{number + 1}" for number in range(100)])
    with pytest.warns(UserWarning, match="Many texts of column 'text' are too long for its 32"):
        encoder.transform(table([numbered(100)]))


def test_a_huge_document_takes_little_memory():
    document = "some words and " * 700_000
    encoder = fitted(["some words"])
    rows = table([document])
    tracemalloc.start()
    lists = encoder.transform(rows)["text"].to_pylist()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * len(document)
    assert set(ids_of("some words and some")[0]) <= set(lists[0])


def test_columns_without_words_and_of_other_types():
    assert bags(fitted(["", "."]), ["", None]) == [[], []]
    assert bags(fitted(["good"]), pa.nulls(1)) == [[]]
    with pytest.warns(UserWarning, match="has no value in any training row"):
        ignoring = fitted(pa.nulls(3))
    assert bags(ignoring, ["good"]) == [[]]
    with pytest.raises(DataError, match="takes text"):
        fitted([1, 2])


def kinds_of(est):
    return dict(est.encoder.describe()[["column", "kind"]].values)


@pytest.mark.filterwarnings("ignore:Column")
def test_only_texts_of_several_words_that_mostly_differ_are_text_by_default():
    rows = range(len(RAW))
    days = pd.date_range("2020-01-01", periods=len(RAW))
    texts = {
        REVIEW: RAW[REVIEW],
        "title": RAW[REVIEW].where(RAW.index % 10 < 7, "Love it"),
        "mostly blank": RAW[REVIEW].where(RAW.index % 4 == 0, ""),
        "chinese": [f"这件衣服很{chr(0x4E00 + row)}" for row in rows],
    }
    categories = {
        "shop": RAW.shop,
        "marital": [f"Married-civ-spouse {'abcdefghij'[row % 10]}" for row in rows],
        "uuid": [str(uuid.uuid5(uuid.NAMESPACE_URL, str(row))) for row in rows],
        "order": [f"Order no {row} / {row % 7}" for row in rows],
        "url": "https://example.com/" + RAW[REVIEW].str.replace(" ", "-"),
        "long date": days.strftime("%A, %B %d, %Y"),
        "marked": pd.Categorical(RAW[REVIEW]),
        "categories": RAW[REVIEW],
    }
    others = {"day": days.strftime("%Y-%m-%d %H:%M"), "price": [f"{row}.5" for row in rows]}
    est = table_estimator()
    est.fit(pd.DataFrame(texts | categories | others | {"liked": RAW.liked}), max_steps=1, **LABEL)
    expected = dict.fromkeys(texts, "Text") | dict.fromkeys(categories, "Categorical")
    assert kinds_of(est) == expected | {"day": "Calendar", "price": "Numeric"}


def test_a_users_own_model_gets_text_only_by_name():
    own = table_estimator(model=Shows)
    with pytest.warns(UserWarning, match=r"pass columns=\{'Review Text': Text\(\)\}"):
        own.fit(RAW, max_steps=1, **LABEL)
    assert kinds_of(own)[REVIEW] == "Categorical"
    stored = table_estimator(encoder=own.encoder)
    stored.fit(RAW, max_steps=1, **LABEL)
    assert kinds_of(stored)[REVIEW] == "Categorical"
    named = table_estimator(model=Shows, encoder=TableEncoder({REVIEW: Text()}))
    named.fit(RAW, max_steps=1, **LABEL)
    given = named.describe().set_index("name").loc[REVIEW]
    assert (given["dtype"], given["shape"], given["columns"]) == ("int64", (32,), [REVIEW])


@pytest.fixture(scope="module")
def trained():
    est = table_estimator(config=SMALL | {"lr": 0.03})
    est.fit(RAW, epochs=5, **LABEL)
    return est


def test_table_net_learns_from_pairs_and_ignores_what_training_hardly_saw(trained):
    later = reviews(100, seed=1)
    assert (as_frame(trained.predict(later)).predicted_label == later.liked).mean() > 0.95
    rows = pd.DataFrame({REVIEW: ["not bad", "zzz not bad qqq", None, "", "zzz"]})
    scores = stacked(as_frame(trained.predict(rows.assign(shop="San Jose"))).prediction)
    np.testing.assert_allclose(scores, scores[[0, 0, 2, 2, 2]], atol=1e-6)
    assert abs(scores[0] - scores[2]).max() > 0.1


def test_several_workers_learn_what_one_does():
    options = {"config": SMALL | {"dropout": 0}, "encoder": TableEncoder(train_unseen=False)}
    one = table_estimator(**options)
    one.fit(RAW, epochs=2, batch_size=len(RAW), **LABEL)
    with table_estimator(2, **options) as two:
        two.fit(RAW[::-1], epochs=2, batch_size=len(RAW), **LABEL)
        assert learnt(two.encoder) == learnt(one.encoder)
        assert_same_weights(two.get_model(), one.get_model(), 1e-4)


def test_an_export_a_checkpoint_and_onnx_predict_alike(trained, tmp_path):
    rows = pd.concat([RAW[:5], pd.DataFrame({REVIEW: [None, numbered(99)], "shop": "San Jose"})])
    rows = rows.drop(columns="liked")
    expected = stacked(as_frame(trained.predict(rows)).prediction)
    model = orca.load_model(trained.export(tmp_path / "model"))
    served = [model.predict(row)["prediction"] for row in rows.to_dict("records")]
    np.testing.assert_allclose(served, expected, atol=1e-5)
    loaded = table_estimator()
    loaded.load(trained.save(tmp_path / "file"))
    np.testing.assert_array_equal(stacked(as_frame(loaded.predict(rows)).prediction), expected)
    onnxruntime = pytest.importorskip("onnxruntime")
    trained.export(tmp_path / "net.onnx", format="onnx")
    session = onnxruntime.InferenceSession(str(tmp_path / "net.onnx"))
    np.testing.assert_allclose(session.run(None, model.encode(rows))[0], expected, atol=1e-5)


def test_a_later_fit_keeps_the_texts_ids_while_a_vocabulary_grows(trained, tmp_path):
    later = reviews(seed=2).assign(shop="Oslo")
    later[REVIEW] += " brand new"
    est = Estimator.from_trained(trained.export(tmp_path), backend="local", seed=0)
    est.fit(later, **LABEL)
    assert "Oslo" in est.encoder.vocabulary("shop")
    assert learnt(est.encoder)["columns"][0] == learnt(trained.encoder)["columns"][0]
    assert (as_frame(est.predict(later)).predicted_label == later.liked).mean() > 0.95


def test_a_report_finds_the_text_important_and_sees_its_words_drift(trained):
    same = trained.report(RAW)
    assert same.importance.index[0] == REVIEW
    assert same.drift.loc[REVIEW, "distance"] == pytest.approx(0)
    drift = trained.report(RAW.assign(**{REVIEW: "sehr gut, good"})).drift.loc[REVIEW]
    assert drift["unseen_share"] == pytest.approx(2 / 3)
    assert drift["distance"] > 2 / 3


def test_on_spark_as_on_pandas(spark, trained):
    df = spark.createDataFrame(RAW).repartition(3)
    est = table_estimator()
    est.fit(df, max_steps=1, **LABEL)
    assert learnt(est.encoder) == learnt(trained.encoder)
    alone = TableEncoder({REVIEW: Text()}).fit(df, **LABEL)
    assert learnt(alone)["columns"] == learnt(trained.encoder)["columns"]
    for scored in trained.transform(df), trained.predict(df).to_spark_df():
        found = scored.toPandas()
        expected = as_frame(trained.predict(found[[REVIEW, "shop"]]))
        np.testing.assert_allclose(
            stacked(found.prediction), stacked(expected.prediction), atol=1e-5
        )
