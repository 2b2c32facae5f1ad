"""pyarrow and Ray Datasets, and data creators."""

import threading

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

from orca._arrow import arrays
from orca.errors import DataError
from orca.learn.pytorch import TrainingOperator
from tests.support import (
    COLUMNS,
    Echo,
    as_pandas,
    assert_same_weights,
    estimator,
    in_batches,
    on_workers,
    predictions,
    regression,
    train_plainly,
)


def check_all_methods(est, source, data):
    expected, _ = train_plainly(est.get_model(), in_batches(data, 1000) * 2)
    for _ in range(2):
        assert est.fit(source, batch_size=1000, **COLUMNS)[0]["num_samples"] == len(data["y"])
    assert_same_weights(est.get_model(), expected)
    assert est.evaluate(source)["num_samples"] == len(data["y"])
    shards = est.predict(source).collect()
    assert sum(len(shard["y"]) for shard in shards) == len(data["y"])
    for shard in shards:
        output = expected(torch.as_tensor(shard["x"])).detach().numpy()[:, 0]
        np.testing.assert_allclose(shard["prediction"], output, atol=1e-5)


def test_a_pyarrow_dataset_with_partitions_and_with_a_filter(workers, tmp_path):
    data = regression(51)
    table = pa.Table.from_pandas(as_pandas(data).assign(part=np.arange(51) // 40))
    ds.write_dataset(
        table, tmp_path, format="parquet", partitioning=["part"], partitioning_flavor="hive"
    )
    files = ds.dataset(tmp_path, partitioning="hive")
    check_all_methods(estimator(workers), files, data)
    assert (
        estimator(workers).fit(files, feature_cols="x", label_cols="part")[0]["num_samples"] == 51
    )
    first = {key: values[:40] for key, values in data.items()}
    check_all_methods(estimator(workers), files.filter(ds.field("part") == 0), first)
    with pytest.raises(DataError, match="no column 'z'"):
        estimator(workers).fit(files, feature_cols="z")


@pytest.mark.long
def test_a_ray_dataset_also_while_workers_hold_every_cpu(ray_cluster, backend):
    import ray.data

    data = regression(51)
    blocks = ray.data.from_arrow(pa.Table.from_pandas(as_pandas(data)))
    check_all_methods(estimator(4, backend=backend), blocks.map_batches(lambda batch: batch), data)


@pytest.mark.cluster
@pytest.mark.parametrize("shapes", [[(2,), (2,)], [(2, 3), (2, 3)], [(1, 3), (2, 3)]])
def test_rays_tensors_of_varying_shape_become_lists(shapes):
    from ray.data.extensions import ArrowVariableShapedTensorArray

    cells = [np.arange(np.prod(shape), dtype=np.float32).reshape(shape) for shape in shapes]
    column = ArrowVariableShapedTensorArray.from_numpy(cells)
    assert arrays.whole(column).to_pylist() == [cell.tolist() for cell in cells]


@pytest.mark.cluster
def test_rays_tensors_of_booleans_become_lists():
    from ray.data.extensions import ArrowTensorArray

    x = np.arange(20).reshape(10, 2) % 3 == 0
    assert arrays.whole(ArrowTensorArray.from_numpy(x)[2:]).to_pylist() == x[2:].tolist()


class Notes(TrainingOperator):
    def setup(self, config):
        self.epochs = []

    def train_epoch(self, iterator, info):
        self.epochs.append([])
        return super().train_epoch(iterator, info)

    def train_batch(self, batch, batch_info):
        self.epochs[-1] += batch[-1].tolist()
        return super().train_batch(batch, batch_info)


def numbered(rows):
    return TensorDataset(torch.zeros(rows, 4), torch.arange(rows) * 1.0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: numbered(21),
        lambda: DataLoader(numbered(21), 4, shuffle=True, num_workers=1),
        lambda: DataLoader(numbered(21), 4, sampler=DistributedSampler(numbered(21))),
        lambda: DataLoader(numbered(50), 4, sampler=SubsetRandomSampler(range(21))),
    ],
)
def test_each_row_once_an_epoch_in_a_new_order(make):
    est = estimator(2, training_operator_cls=Notes)
    est.fit(lambda config: make(), epochs=2, batch_size=4)
    by_rank = on_workers(est, lambda operator: operator.epochs)
    first, second = (left + right for left, right in zip(*by_rank, strict=True))
    assert sorted(first) == sorted(second) == list(range(21))
    assert first != second
    assert est.evaluate(lambda config: make(), batch_size=4)["num_samples"] == 21


def test_a_loaders_collate_function_batch_sampler_and_drop_last_are_kept(workers):
    def collate(rows):
        return [torch.zeros(len(rows), 4)], torch.stack([row[1] for row in rows]) + 100

    est = estimator(workers, training_operator_cls=Notes)
    est.fit(
        lambda c: DataLoader(numbered(9), batch_sampler=[[0, 1], [5], [7, 8]], collate_fn=collate)
    )
    assert set().union(*on_workers(est, lambda op: op.epochs[0])) == {100, 101, 105, 107, 108}
    assert est.fit(lambda c: DataLoader(numbered(21), 4, drop_last=True))[0]["num_samples"] in (
        16,
        20,
    )


def test_predict_keeps_a_labelled_loaders_order(workers):
    dataset = TensorDataset(torch.arange(23.0), torch.zeros(23))
    shards = estimator(workers, model=Echo()).predict(lambda c, size: DataLoader(dataset, size), 4)
    assert predictions(shards).tolist() == list(range(23))
    assert list(shards.first()) == ["x", "y", "prediction"]


def test_an_iterable_dataset_is_the_users_to_split():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter([numbered(1)[0]] * (3 + 6 * torch.distributed.get_rank()))

    assert estimator(2).fit(lambda config: Stream(), batch_size=2)[0]["num_samples"] == 12
    with pytest.raises(DataError, match="3 rows on one worker and 4"):
        estimator(2).fit(lambda config: numbered(3 + torch.distributed.get_rank()))


@pytest.mark.parametrize("made", [[], numbered(0)], ids=["iterable", "dataset"])
def test_an_empty_creator(workers, made):
    est = estimator(workers)
    for method in (est.fit, est.evaluate):
        with pytest.raises(DataError, match="no rows"):
            method(lambda config: made)
    assert est.predict(lambda config: made).collect() == []


def test_the_configs_loader_keys_apply_to_training_on_shards(workers):
    data = {"x": np.zeros((20, 4), "f"), "y": np.arange(20.0)}

    def seen(**config):
        est = estimator(workers, training_operator_cls=Notes, config=config)
        est.fit(data, batch_size=4)
        assert len(est.predict(data)) == 20
        return on_workers(est, lambda operator: operator.epochs[0])[0]

    own = list(range(0, 20, workers))
    assert seen(shuffle=False) == own != seen()
    assert len(seen(drop_last=True)) == len(own) // 4 * 4
    assert seen(sampler=[2, 0]) == seen(batch_sampler=[[2], [0]]) == [own[2], 0]
    assert seen(collate_fn=lambda rows: (torch.zeros(1, 4), torch.ones(1)))[0] == 1
    assert sorted(seen(num_workers=1, pin_memory=False)) == own


def test_what_cannot_be_pickled_is_named(spark, tmp_path):
    lock = threading.Lock()
    with open(tmp_path / "log", "w") as log:
        cases = {
            r"model.*'spark', a SparkSession": {"model": lambda config: spark.range(1)},
            r"optimizer.*'lock'": {"optimizer": lambda model, config: lock},
            r"config.*'file'": {"config": {"file": log}},
        }
        for message, options in cases.items():
            with pytest.raises(TypeError, match=message):
                estimator(2, **options).fit(regression(4))

    def load(config):
        return spark.range(3).collect()

    with pytest.raises(TypeError, match=r"data creator \(load\).*'spark'"):
        estimator(2).fit(load)
