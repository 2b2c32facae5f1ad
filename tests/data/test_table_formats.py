"""Folders whose log says which files count."""

import datetime
import glob
import json
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from orca import OrcaContext
from orca.data._table_formats import check_dataset
from orca.data.pandas import read_csv, read_parquet
from orca.errors import DataError
from tests.data.delta_logs import commit, delete_rows, first_action
from tests.data.files import write

deltalake = pytest.importorskip("deltalake")
pytestmark = pytest.mark.usefixtures("without_spark")
LOGS = [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")]


def live_rows(table):
    return pa.table(deltalake.DeltaTable(table).scan()).to_pandas()


def rows(frame):
    frame = frame.sort_values("id").astype(object)
    return frame.where(frame.notna(), None).to_dict("records")


@pytest.fixture
def table(tmp_path):
    """A partitioned table with updated rows, deleted rows and a column that was added later."""
    folder = tmp_path / "lake" / "a table"
    first = pa.table({"id": range(6), "shop": ["007", "7", "a/b %", None, "007", "7"]})
    deltalake.write_deltalake(folder, first.append_column("n", [[0] * 6]), partition_by="shop")
    deltalake.DeltaTable(folder).update(updates={"n": "1"}, predicate="id = 0")
    deltalake.DeltaTable(folder).delete("id >= 4")
    later = pa.table({"id": [9], "shop": ["7"], "n": [2], "until": [datetime.date(9999, 12, 31)]})
    deltalake.write_deltalake(folder, later, mode="append", schema_mode="merge")
    deltalake.DeltaTable(folder).create_checkpoint()
    return folder


@pytest.mark.parametrize("pattern", ["", "/", "/*", "/*/*.parquet", "/**/*.parquet", "/.."])
def test_a_delta_table_gives_its_live_rows(table, pattern):
    expected = rows(live_rows(table))
    assert len(expected) == 5
    assert rows(read_parquet(f"{table}{pattern}").concat_to_pdf()) == expected


def test_parts_of_a_delta_table(table):
    live = live_rows(table)
    assert rows(read_parquet(table / "shop=7").concat_to_pdf()) == rows(live[live.shop == "7"])
    assert rows(read_parquet(deltalake.DeltaTable(table).file_uris()).concat_to_pdf()) == rows(live)
    found = read_parquet(table, ["id"], [("shop", "=", "7"), ("n", "<", 2)]).concat_to_pdf()
    assert rows(found) == [{"id": 1}]
    with pytest.raises(DataError, match=r"Delta.*log does not name"):
        read_parquet(glob.glob(f"{table}/shop=7/*.parquet"))


def test_a_live_file_that_is_missing_is_an_error(table):
    next(table.glob("shop=a*/*.parquet")).unlink()
    with pytest.raises(DataError, match="is missing"):
        read_parquet(table).collect()


def test_delta_names_its_extra(table, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ImportError, match="needs the extra delta: pip install deltalake"):
        read_parquet(table)


@pytest.mark.parametrize("is_cut", [False, True])
def test_deletion_vectors(tmp_path, request, is_cut):
    if is_cut:
        request.getfixturevalue("small_pieces")
    folder = tmp_path / "a table"
    deltalake.write_deltalake(
        folder,
        pa.table({"id": range(10), "shop": ["a b%"] * 10}),
        partition_by="shop",
        configuration={"delta.enableDeletionVectors": "true"},
        writer_properties=deltalake.WriterProperties(max_row_group_size=4),
    )
    delete_rows(folder, 1, [1, 4, 6])
    shards = read_parquet(folder)
    assert shards.num_partitions() == (3 if is_cut else 1)
    assert shards.concat_to_pdf()["id"].tolist() == [0, 2, 3, 5, 7, 8, 9]
    assert read_parquet(folder, filters=[("id", ">", 4)]).concat_to_pdf()["id"].tolist() == [
        5,
        7,
        8,
        9,
    ]
    with pytest.raises(DataError, match="Delta"):
        check_dataset(ds.dataset(folder))


def test_column_mapping_with_renamed_columns(tmp_path):
    data = pa.table({"id": [1, 2], "shop": ["007", "7"], "info": [[{"size": 3}], None]})
    mapping = {"delta.columnMapping.mode": "name"}
    deltalake.write_deltalake(tmp_path, data, partition_by="shop", configuration=mapping)
    metadata = first_action(tmp_path, "metaData")
    metadata["schemaString"] = metadata["schemaString"].replace('"size"', '"area"')
    commit(tmp_path, 1, {"metaData": metadata})
    first, second = rows(read_parquet(tmp_path).concat_to_pdf())
    assert (first["id"], first["shop"], list(first["info"])) == (1, "007", [{"area": 3}])
    assert second == {"id": 2, "shop": "7", "info": None}
    assert rows(read_parquet(tmp_path, ["id"], [("id", "=", 2)]).concat_to_pdf()) == [{"id": 2}]
    metadata["configuration"]["delta.columnMapping.mode"] = "id"
    commit(tmp_path, 2, {"metaData": metadata})
    with pytest.raises(DataError, match="column mapping by id"):
        read_parquet(tmp_path)


def test_an_unknown_delta_feature_is_refused_by_name(tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"id": [1]}))
    features = {"readerFeatures": ["rowShuffling"], "writerFeatures": ["rowShuffling"]}
    commit(tmp_path, 1, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(DataError, match="rowShuffling"):
        read_parquet(tmp_path)


@pytest.mark.parametrize("path", ["", "t", "t/data", "t/data/*.parquet", "t/data/f.parquet"])
@pytest.mark.parametrize(("name", "log"), LOGS)
def test_iceberg_and_hudi_are_refused_by_name(tmp_path, name, log, path):
    write(tmp_path / "t" / log, "{}")
    write(tmp_path / "t/data/f.parquet", pd.DataFrame({"id": [1]}).to_parquet())
    with pytest.raises(DataError, match=name):
        read_parquet(tmp_path / path)
    with pytest.raises(DataError, match=name):
        check_dataset(ds.dataset(tmp_path / "t/data"))


def test_a_folder_that_is_only_called_metadata_is_no_table(tmp_path):
    write(tmp_path / "metadata/columns.metadata.json", "{}")
    write(tmp_path / "data/f.parquet", pd.DataFrame({"id": [1]}).to_parquet())
    assert len(read_parquet(tmp_path / "data")) == 1


@pytest.mark.parametrize("reader", [read_csv, read_parquet])
def test_a_stream_gives_only_the_files_that_it_committed(tmp_path, reader):
    for number in range(4):
        frame = pd.DataFrame({"id": [number]})
        content = frame.to_parquet() if reader is read_parquet else frame.to_csv(index=False)
        write(tmp_path / "day=1" / f"part-{number}", content)
    for batch, numbers in {"0": [0], "1.compact": [0, 1], "2": [3]}.items():
        entries = [{"path": f"file:///moved/day=1/part-{n}", "action": "add"} for n in numbers]
        write(tmp_path / "_spark_metadata" / batch, "\n".join(["v1", *map(json.dumps, entries)]))
    for path in ("", "day=1", "*/part-*"):
        assert reader(tmp_path / path).concat_to_pdf()["id"].tolist() == [0, 1, 3]
    with pytest.raises(DataError, match=r"Spark stream.*does not name"):
        reader(tmp_path / "day=1" / "part-2")


def test_a_pyarrow_dataset_is_refused_only_if_it_has_dead_rows(table, tmp_path):
    with pytest.raises(DataError, match=r"Pass deltalake's DeltaTable\(path\) itself"):
        check_dataset(ds.dataset(table, partitioning="hive"))
    check_dataset(deltalake.DeltaTable(table).to_pyarrow_dataset())
    deltalake.write_deltalake(tmp_path / "appended", pa.table({"id": [1]}))
    check_dataset(ds.dataset(tmp_path / "appended"))
    pq.write_table(pa.table({"id": [1]}), tmp_path / "plain.parquet")
    check_dataset(ds.dataset(tmp_path / "plain.parquet"))
    check_dataset(ds.dataset(pa.table({"id": [1]})))


def test_tables_in_spark_and_at_urls_that_only_spark_can_open(spark, table, monkeypatch):
    monkeypatch.undo()
    OrcaContext.pandas_read_backend = "spark"
    live = rows(live_rows(table))
    assert rows(read_parquet(table).concat_to_pdf()) == live
    hadoop = spark.sparkContext._jsc.hadoopConfiguration()
    hadoop.set("fs.viewfs.mounttable.tables.link./lake", table.parent.as_uri())
    with pytest.raises(DataError, match=r"Delta.*spark.read.format"):
        read_parquet("viewfs://tables/lake/a table/shop=7")
    pd.DataFrame({"id": [1]}).to_parquet(table.parent / "source.parquet")
    stream = spark.readStream.schema("id long").parquet(f"{table.parent}/source.*").writeStream
    stream = stream.option("checkpointLocation", f"{table.parent}/progress")
    stream.trigger(availableNow=True).start("viewfs://tables/lake/sink").awaitTermination()
    pd.DataFrame({"id": [2]}).to_parquet(table.parent / "sink" / "part-of-a-failed-batch")
    for path in (table.parent / "sink", "viewfs://tables/lake/sink"):
        assert read_parquet(path).concat_to_pdf()["id"].tolist() == [1]
    with pytest.raises(DataError, match="Spark stream"):
        read_parquet("viewfs://tables/lake/sink/part-*")
    for name, log in LOGS:
        write(table.parent / name / log, "{}")
        with pytest.raises(DataError, match=f"in {name} format"):
            read_parquet(f"viewfs://tables/lake/{name}")
