"""A new column kind is one file: its settings, and its codec."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest

import orca
from orca._arrow.encoding.kinds.base import CODECS, Codec, Encoded, Kind, codec_for
from orca.errors import CheckpointError
from orca.table import TableEncoder, TableNet
from orca.table._encoder import encoding_of
from tests.support import estimator
from tests.table.tables import Plain, stacked, table_estimator


@dataclass(frozen=True)
class Length(Kind):
    """The number of characters in a text."""


@codec_for(Length)
class LengthCodec(Codec):
    takes = ("text",)
    gives_number = True

    def numbers(self, name, array):
        return pc.utf8_length(array).to_numpy(zero_copy_only=False).astype(np.float64)

    def encode(self, column, array, vocabulary):
        return Encoded(number=self.numbers(column.name, array))


@dataclass(frozen=True)
class Letters(Kind):
    """How often a text has "a", and how often "b"."""


@codec_for(Letters)
class LettersCodec(Codec):
    takes = ("text",)

    def vector_width(self, column):
        return 2

    def encode(self, column, array, vocabulary):
        counts = [pc.count_substring(array.cast("string"), each).fill_null(0) for each in "ab"]
        return Encoded(vector=np.stack(counts, 1).astype(np.float32))


def test_a_kind_may_give_a_vector(tmp_path):
    counts = np.random.default_rng(0).integers(0, 5, (400, 2))
    notes = ["a" * a + "b" * b for a, b in counts]
    rows = pd.DataFrame({"note": notes, "more": counts[:, 0] > counts[:, 1]})
    est = table_estimator(encoder=TableEncoder({"note": Letters()}))
    est.fit(rows, epochs=4, label_cols="more")
    assert stacked(est.encoder.transform(rows)["note"]).tolist() == counts.tolist()
    described = est.describe().set_index("name").loc["note"]
    assert (described["dtype"], described["shape"]) == ("float32", (2,))
    served = orca.load_model(est.export(tmp_path)).predict([{"note": "abbbb"}, {"note": "aaaa"}])
    assert served["predicted_label"].tolist() == [False, True]


def test_an_encoder_knows_whether_its_model_is_orcas():
    def is_builtin(**options):
        return encoding_of(table_estimator(**options).encoder).for_builtin_model

    assert is_builtin()
    assert not is_builtin(model=Plain)
    assert not is_builtin(preprocess=dict)
    assert not is_builtin(model=Plain, encoder=table_estimator().encoder)


def test_a_kind_of_one_file_trains_and_is_served(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 40, 400)
    rows = pd.DataFrame({"note": ["x" * each for each in lengths], "long": lengths > 20})
    encoder = TableEncoder({"note": Length()})
    est = estimator(
        model=TableNet, encoder=encoder, task="classification", loss=None, optimizer=None
    )
    est.fit(rows, epochs=4, label_cols="long")
    assert est.encoder.describe()["median"][0] == np.median(lengths)
    served = orca.load_model(est.export(tmp_path)).predict([{"note": "ab"}, {"note": "ab" * 18}])
    assert served["predicted_label"].tolist() == [False, True]


def test_an_export_names_the_kind_that_its_reader_lacks(tmp_path, monkeypatch):
    rows = pd.DataFrame({"note": ["a", "bb", "ccc"], "y": [1.0, 2.0, 3.0]})
    est = estimator(model=TableNet, encoder=TableEncoder({"note": Length()}))
    est.fit(rows, label_cols="y")
    est.export(tmp_path)
    monkeypatch.delitem(CODECS, Length)
    with pytest.raises(CheckpointError, match="kind Length"):
        orca.load_model(tmp_path)
