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
from tests.support import estimator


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
