import bz2
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from orca import OrcaContext
from orca.data.pandas import read_csv, read_json, read_parquet
from orca.errors import DataError
from tests.data.files import write
from tests.data.marks import needs_pandas_2

CLEAN = """id,name,price,day
1,Zoë,1.5,01.02.2024
2,"two
lines",1234.25,02.02.2024
3,"a,b;c",,03.02.2024
"""
TABLE = pd.read_csv(io.StringIO(CLEAN))
EUROPEAN = TABLE.to_csv(sep=";", decimal=",", index=False)
RECORDS = json.loads(TABLE.to_json(orient="records"))
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, "junk" if name.startswith("__MACOSX") else CLEAN)
    return buffer.getvalue()


CSV_FORMS = {
    "clean": CLEAN,
    "tabs": TABLE.to_csv(sep="\t", index=False),
    "semicolons and decimal commas": EUROPEAN,
    "grouped thousands": EUROPEAN.replace("1234,25", "1.234,25"),
    "quoted decimal commas": TABLE.to_csv(decimal=",", index=False),
    "excel's separator line": "sep=;\n" + EUROPEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows code page": EUROPEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + EUROPEAN.replace("\n3;", "\n;;;\n\n3;") + ";;;\n",
    "title": "Sales, by day\n\n" + EUROPEAN,
    "padded title": "Sales;;;\nExported;2024-02-03;;\n;;;\n" + EUROPEAN,
    "spaces round names": CLEAN.replace("id,name,price", " id , name,price "),
    "separator at line ends": CLEAN.replace("day\n", "day,\n").replace("2024\n", "2024,\n"),
    "spaces after separators": EUROPEAN.replace(";", "; ").replace("b; c", "b;c"),
    "gzip": gzip.compress(EUROPEAN.encode("utf-16")),
    **{f"bzip2 -{level}": bz2.compress(CLEAN.encode(), level) for level in (1, 5, 9)},
    "xz": lzma.compress(CLEAN.encode()),
    "zip": zipped("__MACOSX/._f.csv", "f.csv"),
    "a code fence": f"```csv\n{CLEAN}```\n",
    "a code fence below a sentence": f"Here is the table\n\n~~~\n{EUROPEAN}~~~\n\n",
    "a row of totals": CLEAN + "Total,,1235.75,\n",
    "spaces after separators, but not before quotes": EUROPEAN.replace(";", "; ")
    .replace("b; c", "b;c")
    .replace('; "', ';"'),
    "old mac line ends": CLEAN.replace("\n", "\r"),
}
JSON_FORMS = {
    "lines": LINES,
    "array": json.dumps(RECORDS),
    "indented array in utf-16": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "crlf, a mark and blank lines": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "gzip": gzip.compress(LINES.encode("cp1252")),
}


@pytest.fixture(params=["spark", "pandas"])
def backend(request, spark):
    OrcaContext.pandas_read_backend = request.param
    return request.param


@pytest.mark.parametrize("form", CSV_FORMS)
def test_each_csv_form_gives_what_the_clean_file_gives(without_spark, tmp_path, form):
    assert_frame_equal(read_csv(write(tmp_path / "f", CSV_FORMS[form])).concat_to_pdf(), TABLE)


@pytest.mark.parametrize("form", JSON_FORMS)
def test_each_json_form_gives_what_the_clean_file_gives(without_spark, tmp_path, form):
    assert_frame_equal(read_json(write(tmp_path / "f", JSON_FORMS[form])).concat_to_pdf(), TABLE)


def test_a_folder_of_all_forms_on_either_backend(backend, tmp_path):
    for reader, forms in ((read_csv, CSV_FORMS), (read_json, JSON_FORMS)):
        folder = tmp_path / f"a [{reader.__name__}]"
        for index, content in enumerate(forms.values()):
            write(folder / f"{index}.txt", content)
        write(folder / "_SUCCESS", "not data")
        expected = pd.concat([TABLE] * len(forms), ignore_index=True)
        assert_frame_equal(reader(folder).concat_to_pdf(), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\nx;1,234\ny;5,678\n", r"column 'b' holds '\d,\d+'.*decimal="),
        ("имя,город\nИван,Москва\n".encode("cp1251"), "encoding="),  # noqa: RUF001
        ("имя,город\nИван,Москва\n".encode("utf-16-le"), "UTF-16.*encoding="),  # noqa: RUF001
        ("姓名,城市\n张三丰,北京市朝阳区\n".encode("utf-16-be"), "UTF-16.*encoding="),
        ("a,b\n1,2,5\n3,4,5\n", "names 2 columns, but line 2 has 3"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "line 4"),
        (gzip.compress(CLEAN.encode())[:-9], "cut short"),
        (bz2.compress(CLEAN.encode())[:30] + bytes(200), "damaged"),
        (zipped("a.csv", "b.csv"), "several files"),
        ("\n\n", "no data"),
        (LINES, "read_json"),
        ("miasto,kraj\nWrocław,PL\n".encode("cp1250"), "encoding="),
        ("```\na,b\n1,2\n3,4\n```\nIs there anything else\n", "fence in line 5"),
        ("a,b\nx,2\ny,4\nTotal,9\n", "labelled 'Total'.*skipfooter=1"),
    ],
)
def test_what_is_ambiguous_or_broken_names_the_file(without_spark, tmp_path, content, message):
    with pytest.raises(DataError, match=r"odd\.csv.*" + message):
        read_csv(write(tmp_path / "odd.csv", content)).collect()


def test_broken_json_names_the_file_and_the_line(without_spark, tmp_path):
    with pytest.raises(DataError, match=r"odd\.json.*line 4"):
        read_json(write(tmp_path / "odd.json", LINES + '{"id": }\n'))


@pytest.mark.parametrize(
    ("text", "keywords"),
    [
        ("a;b\nx;1,234\n", {"sep": ";", "thousands": ","}),
        ("a;b\nx;1,234\n", {"sep": ";", "decimal": ","}),
        ("a;b\n1;2\n", {"sep": ","}),
        ("1,2\n3,4\n", {"header": None}),
        ("1,2\n3,4\n", {"names": ["p", "q"]}),
        ("note\na,b\n1,2\n", {"skiprows": 1}),
        (",a\n0,5\n1,6\n", {}),
        ("a,,c\nx,y,z\nu,v,w\n", {}),
        ("text\nhello there\nbye\n", {}),
        pytest.param(
            "a,b\n01022024,1\n",
            {"parse_dates": ["a"], "date_format": "%d%m%Y"},
            marks=needs_pandas_2,
        ),
        ("BZh9,b\n1,2\n", {}),
        (CLEAN, {"usecols": ["id", "price"], "dtype": {"price": "float32"}, "index_col": "id"}),
        (CLEAN, {"dtype": str, "nrows": 2}),
    ],
)
def test_keywords_win_and_mean_what_they_do_in_pandas(without_spark, tmp_path, text, keywords):
    found = read_csv(write(tmp_path / "f.csv", text), **keywords).first()
    assert_frame_equal(found, pd.read_csv(io.StringIO(text), **keywords))


def test_files_that_were_put_end_to_end(without_spark, tmp_path):
    found = read_csv(write(tmp_path / "f.csv", '"a",b\n1,x\n"a",b\n"a",b\n3,y\n')).first()
    assert found.to_dict("list") == {"a": [1, 3], "b": ["x", "y"]}


def test_one_column_of_decimal_commas(without_spark, tmp_path):
    found = read_csv(write(tmp_path / "f.csv", "price\n1,5\n2,25\n")).first()
    assert found.to_dict("list") == {"price": [1.5, 2.25]}


@pytest.mark.parametrize("word", ["Muñoz", "São Paulo", "Søren", "3 €", "£3", "20 °C"])
def test_western_text_is_not_taken_for_another_code_page(without_spark, tmp_path, word):
    found = read_csv(write(tmp_path / "f.csv", f"id,word\n1,{word}\n".encode("cp1252"))).first()
    assert found["word"].tolist() == [word]


def test_a_guessed_encoding_is_logged(without_spark, tmp_path, caplog):
    read_csv(write(tmp_path / "old.csv", CLEAN.encode("cp1252")))
    assert "old.csv is not UTF-8; reading it as cp1252" in caplog.text


@pytest.mark.parametrize("kind", ["csv", "json", "parquet"])
def test_columns_are_matched_by_name_and_different_ones_are_an_error(without_spark, tmp_path, kind):
    reader = {"csv": read_csv, "json": read_json, "parquet": read_parquet}[kind]
    options = {"orient": "records"} if kind == "json" else {"index": False}
    for name, frame in {"a": TABLE, "b": TABLE.iloc[:, ::-1], "c": TABLE[["id"]]}.items():
        getattr(frame, f"to_{kind}")(tmp_path / f"{name}.{kind}", **options)
    for shard in reader(str(tmp_path / "[ab].*")).collect():
        assert_frame_equal(shard.fillna(0), TABLE.fillna(0))
    with pytest.raises(DataError, match=rf"c\.{kind} and .*a\.{kind} have different columns"):
        reader(tmp_path)
    with pytest.raises(DataError, match="matches no file"):
        reader([tmp_path / f"a.{kind}", tmp_path / "missing"])


def test_urls_and_partitioned_parquet(without_spark):
    TABLE.to_csv("memory://readers/f.csv", index=False)
    assert_frame_equal(read_csv("memory://readers/*.csv").first(), TABLE)
    TABLE.to_parquet("memory://readers/table", partition_cols=["id"])
    found = read_parquet("memory://readers/table", columns=["id", "name"]).concat_to_pdf()
    assert_frame_equal(found, TABLE[["id", "name"]], check_dtype=False)


def test_the_spark_backend_cuts_large_files(backend, spark, tmp_path):
    frame = pd.DataFrame({"id": range(40_000), "value": np.arange(40_000) / 8, "text": "x;y"})
    write(tmp_path / "f.csv", "A title\n" + frame.to_csv(sep=";", decimal=",", index=False))
    frame.to_json(tmp_path / "f.json", orient="records", lines=True)
    frame.to_parquet(tmp_path / "f.parquet", row_group_size=15_000)
    spark.conf.set("spark.sql.files.maxPartitionBytes", "300k")
    try:
        for reader in (read_csv, read_json, read_parquet):
            shards = reader(tmp_path / f"f.{reader.__name__[5:]}")
            assert (shards.num_partitions() > 1) == (backend == "spark")
            assert_frame_equal(shards.concat_to_pdf(), frame)
    finally:
        spark.conf.unset("spark.sql.files.maxPartitionBytes")


def test_a_url_that_only_spark_can_open(spark, tmp_path):
    write(tmp_path / "text" / "f.csv", CSV_FORMS["padded title"])
    TABLE.to_parquet(tmp_path / "f.parquet")
    hadoop = spark.sparkContext._jsc.hadoopConfiguration()
    hadoop.set("fs.viewfs.mounttable.test.link./data", tmp_path.as_uri())
    assert_frame_equal(read_csv("viewfs://test/data/text").concat_to_pdf(), TABLE)
    assert len(read_parquet("viewfs://test/data/f.parquet")) == 3


def test_large_integers_beside_gaps_are_read_whole(without_spark, tmp_path):
    large = 2**60 + 1
    pq.write_table(pa.table({"id": [large, None], "n": [1, None]}), tmp_path / "p")
    records = [{"id": large, "n": 1}, {"id": None, "n": None}]
    frames = [
        read_csv(write(tmp_path / "c", f"id,n,t\n{large},1,a\n,,b\n")),
        read_json(write(tmp_path / "a", json.dumps(records))),
        read_json(write(tmp_path / "l", "\n".join(map(json.dumps, records)))),
        read_parquet(tmp_path / "p"),
    ]
    for frame in (each.concat_to_pdf() for each in frames):
        assert frame["id"].tolist()[0] == large and frame["id"].isna()[1]
        assert frame["n"].dtype == float
