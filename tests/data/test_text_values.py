"""Values in CSV and JSON files come out as they were written."""

import io
import json

import fsspec
import numpy as np
import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pandas.testing import assert_frame_equal

from orca.data.pandas import read_csv, read_json, read_parquet
from orca.errors import DataError
from tests.data.files import write

pytestmark = pytest.mark.usefixtures("without_spark")
RECORDS = [
    {"zip": "00123", "date": "2024-01-02", "seen_at": 1700000000, "modified": "1", "007": 1.0},
    {"zip": "1E5", "date": "9999-12-31", "seen_at": 1700000001, "modified": "2", "007": 2.0},
]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    "text", [lines(RECORDS), json.dumps(RECORDS), pd.DataFrame(RECORDS).to_json()]
)
def test_json_takes_no_type_from_names_or_quoted_text(tmp_path, text):
    assert_frame_equal(read_json(write(tmp_path / "f", text)).first(), pd.DataFrame(RECORDS))


def test_json_keywords_convert_only_the_columns_that_they_name(tmp_path):
    path = write(tmp_path / "f", lines(RECORDS))
    found = read_json(path, dtype={"modified": "int32"}, convert_dates=["seen_at"]).first()
    expected = pd.DataFrame(RECORDS).astype({"modified": "int32"})
    expected["seen_at"] = pd.to_datetime(expected["seen_at"], unit="s")
    assert_frame_equal(found, expected)
    assert read_json(path, convert_dates=True).first()["seen_at"].dtype.kind == "M"
    with pytest.raises(DataError, match="'zip' cannot become"):
        read_json(path, dtype={"zip": int})


def test_json_text_beside_numbers(tmp_path):
    records = [{"code": 7, "score": 1.5}, {"code": "07", "score": "-Infinity"}]
    found = read_json(write(tmp_path / "f", lines(records))).first()
    assert found.to_dict("list") == {"code": ["7", "07"], "score": [1.5, -np.inf]}


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records"])
def test_large_json_integers_beside_nulls_in_each_layout(tmp_path, orient):
    frame = pd.DataFrame({"id": pd.array([2**60 + 1, None, 3]), "text": ["1" * 20, "b", "c"]})
    path = write(tmp_path / "f", frame.astype(object).to_json(orient=orient))
    assert_frame_equal(read_json(path, orient=orient).first(), frame)


def test_csv_codes_keep_their_zeros_in_all_files(tmp_path):
    write(tmp_path / "a.csv", 'zip,month,state,price\n10001,01,"12",000.5\n')
    write(tmp_path / "b.csv", 'zip,month,state,price\n02139,02,"06",001\n2139,12,"6",1.5\n')
    assert read_csv(tmp_path).concat_to_pdf().to_dict("list") == {
        "zip": ["10001", "02139", "2139"],
        "month": [1, 2, 12],
        "state": ["12", "06", "6"],
        "price": [0.5, 1.0, 1.5],
    }
    for dtype in ({"zip": int}, {0: int}):
        assert read_csv(tmp_path, dtype=dtype).concat_to_pdf()["zip"].tolist() == [
            10001,
            2139,
            2139,
        ]


def test_a_code_far_down_a_csv_file_is_an_error(tmp_path):
    path = write(tmp_path / "f.csv", "zip,n\n" + "10001,1\n" * 40_000 + "02139,1\n")
    with pytest.raises(DataError, match=r"'zip' begins with numbers.*dtype"):
        read_csv(path).collect()
    assert read_csv(path, dtype={"zip": str}).first()["zip"].iloc[-1] == "02139"


def test_csv_floats_are_exact(tmp_path):
    values = np.random.default_rng(0).random(200) / 1000
    pd.DataFrame({"x": values}).to_csv(tmp_path / "f.csv", index=False)
    assert read_csv(tmp_path / "f.csv").first()["x"].tolist() == values.tolist()


@pytest.mark.parametrize(
    ("text", "keywords"),
    [
        ("word,n\nthe,9\nof,7\ntotal,5\n", {}),
        ("kind,n\nTotal,9\nPart,7\nTotal,5\n", {}),
        ("word\nthe\nof\nTotal\n", {}),
        ("a,n\nx,1\ny,2\nTotal,3\n", {"skipfooter": 0}),
        ("a,n\nx,1\ny,2\nTotal,3\n", {"skipfooter": 1, "engine": "python"}),
        ("```\na,n\nx,1\ny,2\n```\n", {"skiprows": 1, "skipfooter": 1, "engine": "python"}),
        ('id,text\n1,"see\n```py\nx\n```\n"\n2,"and\n```\ny\n```"\n', {}),
        ('id,path\n1,"c:\\a,b\\"\n2,"\\\\host,\\d"\n', {}),
        ("name,age\nAnn,unknown\nBob,30\nCy,40\n", {}),
        ("a,b\nkg,m\n1,2\n3,4\n", {"header": 0}),
    ],
)
def test_rows_that_only_look_special_are_data(tmp_path, text, keywords):
    found = read_csv(write(tmp_path / "f.csv", text), **keywords).first()
    assert_frame_equal(found, pd.read_csv(io.StringIO(text), **keywords))


def test_a_row_of_units_is_an_error_whose_remedy_works(tmp_path):
    path = write(tmp_path / "f.csv", "Parcels\nid,mass,length\n,kg,m\n1,2,3\n4,5,6\n")
    with pytest.raises(DataError, match=r"Line 3 .* units. Pass skiprows=\[0, 2\]"):
        read_csv(path)
    found = read_csv(path, skiprows=[0, 2]).first()
    assert found.to_dict("list") == {"id": [1, 4], "mass": [2, 5], "length": [3, 6]}


@pytest.mark.parametrize("end", ["Total,60000\n", "```\n"])
def test_the_end_of_a_large_file_is_not_data_either(small_pieces, tmp_path, end):
    path = write(tmp_path / "f.csv", "```\nshop,sales\n" + "north,1\n" * 60_000 + end)
    found = read_csv(path).concat_to_pdf()
    assert_frame_equal(found, pd.DataFrame({"shop": ["north"] * 60_000, "sales": 1}))


class Cluster(MemoryFileSystem):
    """As in fsspec's HDFS, the host and the port choose the file system, and are in no path."""

    protocol = "cluster"
    hosts = {}

    def __init__(self, host="default", port=0):
        super().__init__()
        self.store = self.hosts.setdefault((host, port), {})
        self.pseudo_dirs = ["", "/data"]

    @classmethod
    def _strip_protocol(cls, path):
        return fsspec.utils.infer_storage_options(path)["path"].rstrip("/")

    @staticmethod
    def _get_kwargs_from_urls(path):
        found = fsspec.utils.infer_storage_options(path)
        return {key: found[key] for key in ("host", "port") if key in found}


@pytest.mark.parametrize("path", ["data", "data/", "data/f", "d*/*"])
@pytest.mark.parametrize("reader", [read_csv, read_json, read_parquet])
def test_a_url_keeps_its_host_and_port(reader, path):
    fsspec.register_implementation("cluster", Cluster, clobber=True)
    for host, port, value in (("default", 0, 0), ("data", 8020, 1), ("data", 9000, 2)):
        frame = pd.DataFrame({"n": [value]})
        contents = {
            read_csv: frame.to_csv(index=False).encode(),
            read_json: frame.to_json(orient="records").encode(),
            read_parquet: frame.to_parquet(),
        }
        Cluster(host, port).pipe_file("/data/f", contents[reader])
    shards = reader([f"cluster://data:8020/{path}", f"cluster://data:9000/{path}"])
    assert shards.concat_to_pdf()["n"].tolist() == [1, 2]


def test_a_glob_takes_each_file_once_and_no_hidden_folder(tmp_path):
    for name in ("a/f.csv", "a/b/g.csv", "a/_temporary/0/h.csv"):
        write(tmp_path / name, f"name\n{name[-5]}\n")
    for pattern in ("**", "**/*.csv"):
        assert sorted(read_csv(f"{tmp_path}/{pattern}").concat_to_pdf()["name"]) == ["f", "g"]
    assert read_csv(f"{tmp_path}/*/_temporary/*").concat_to_pdf()["name"].tolist() == ["h"]
