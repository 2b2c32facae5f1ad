"""How columns become a model's inputs and a loss's labels."""

import time

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from orca.errors import DataError, WorkerError
from orca.learn.metrics import Accuracy
from orca.learn.pytorch.callbacks import Callback
from tests.support import (
    COLUMNS,
    Echo,
    as_pandas,
    assert_same_weights,
    classes,
    classifier,
    estimator,
    in_batches,
    mlp,
    predictions,
    regression,
    train_plainly,
)

TABLE = pd.DataFrame({"a": [1, 2, 3], "b": [0.5, 1.5, 2.5], "c": [True, False, True], "y": 1.0})


def given(forward, columns, table=TABLE, layer=None, **options):
    """Return the shapes and dtypes of what a model with this ``forward`` is called with."""
    seen = []

    def note(module, args, kwargs):
        describe = lambda t: (tuple(t.shape), str(t.dtype).removeprefix("torch."))  # noqa: E731
        seen.append({k: describe(v) for k, v in kwargs.items()} or list(map(describe, args)))

    def model(config):
        made = type("Model", (nn.Module,), {"forward": forward})()
        made.layer = layer or nn.Linear(2, 2)
        made.register_forward_pre_hook(note, with_kwargs=True)
        return made

    estimator(model=model, **options).predict(table, feature_cols=columns)
    return seen[0]


def one(self, x):
    return torch.zeros(len(x))


def two(self, x, z):
    return torch.zeros(len(x))


def test_the_ways_to_name_inputs():
    floats = "float32"
    assert given(two, ["a", "b"]) == [((3,), floats), ((3,), floats)]
    assert given(one, ["a", "b", "c"]) == [((3, 3), floats)]
    assert given(two, [["a", "b"], "c"]) == [((3, 2), floats), ((3,), floats)]
    assert given(two, {"z": "a", "x": ["b", "c"]}) == {"z": ((3,), floats), "x": ((3, 2), floats)}
    assert given(one, "b", layer=nn.Linear(1, 2)) == [((3, 1), floats)]


def test_dtypes_follow_the_model():
    embedding = nn.Embedding(9, 2)
    assert given(two, ["a", "b"], layer=embedding) == [((3,), "int64"), ((3,), "float32")]
    assert given(two, [["a", "c"], ["a", "b"]], layer=embedding) == [
        ((3, 2), "int64"),
        ((3, 2), "float32"),
    ]
    assert given(one, "a", layer=embedding, dtypes={"a": torch.float32}) == [((3,), "float32")]
    for dtype in ("float64", "bfloat16"):
        assert given(one, "b", layer=nn.Linear(2, 2).to(getattr(torch, dtype))) == [((3,), dtype)]


def test_shards_keep_their_dtypes_and_their_structure():
    pixels, wide = np.zeros((3, 2, 2), np.uint8), np.zeros(3)
    expected = [((3, 2, 2), "uint8"), ((3,), "float32")]
    assert given(two, None, {"x": (pixels, wide)}) == expected
    assert given(two, None, {"x": {"x": pixels, "z": wide}}) == dict(
        zip("xz", expected, strict=True)
    )

    class TakesDict(Echo):
        def forward(self, batch):
            return batch["z"] + 1

    result = estimator(model=TakesDict()).predict({"x": {"x": pixels, "z": wide}})
    assert predictions(result).tolist() == [1, 1, 1]


def test_two_readings_give_an_error_that_shows_both():
    with pytest.raises(DataError) as caught:
        given(lambda self, x, mask=None: x, ["a", "b"])
    assert "[['a', 'b']]" in str(caught.value) and "{'x': 'a', 'mask': 'b'}" in str(caught.value)
    with pytest.raises(DataError, match=r"gives 3 input.*\(x, z\)"):
        given(two, ["a", "b", "c"])


def test_a_dtype_mismatch_in_the_model_names_dtypes():
    model = nn.Sequential(nn.Linear(2, 1))
    model.register_module("unused", nn.Identity())
    model.unused.table = nn.Embedding(2, 2)
    with pytest.raises(WorkerError, match="dtypes="):
        estimator(model=model).predict(TABLE, feature_cols=["a", "c"])


def test_a_cast_that_changes_an_integer_is_refused_unless_asked_for():
    table = pd.DataFrame({"id": [1, 2**24 + 1]})
    with pytest.raises(DataError, match="'id' holds 16777217"):
        given(one, "id", table)
    assert given(one, "id", table, dtypes={"id": torch.float32}) == [((2,), "float32")]


def test_a_model_may_edit_its_input_in_place():
    class Edits(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(2))

    data, est = regression(12), estimator(model=Edits(4, 1))
    steps = [(data["x"].copy(), data["y"]) for _ in range(3)]
    expected, _ = train_plainly(est.get_model(), steps)
    est.fit(data, epochs=3, shuffle=False)
    assert_same_weights(est.get_model(), expected)


@pytest.mark.parametrize(
    "loss", [nn.MSELoss(), nn.MSELoss, functional.mse_loss, lambda c: nn.MSELoss()]
)
def test_a_scalar_label_is_not_broadcast_however_the_loss_is_given(loss):
    data = {**regression(9), "y": np.arange(9)}
    est = estimator(loss=loss)
    output = est.get_model()(torch.as_tensor(data["x"])).detach().numpy()[:, 0]
    assert est.evaluate(data)["val_loss"] == pytest.approx(np.mean((output - data["y"]) ** 2), 1e-5)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, 3], r"'y' holds the label 3.*0 to 2"),
        ([0, -1, 2], "'y' holds the label -1"),
        ([0.0, 1.5, 2.0], "'y' holds 1.5"),
        (["a", "b", "c"], r"'y' is of type string, such as 'a'.*preprocess_labels"),
    ],
)
def test_bad_class_labels_name_the_column(workers, labels, message):
    est = estimator(workers, model=classifier, loss=nn.CrossEntropyLoss())
    table = as_pandas(regression(3))
    with pytest.raises(DataError, match=message):
        est.fit(table.assign(y=labels), **COLUMNS)
    assert est.fit(table.assign(y=[0.0, 1.0, 2.0]), **COLUMNS)[0]["num_samples"] == 3


def test_a_rank_that_borrows_a_bad_label_gives_the_same_error():
    class Late(Callback):
        def before_train_iter(self, runner):
            time.sleep(runner.rank == 0)  # Rank 0 holds all three rows, so let the other be first.

    est = estimator(2, model=classifier, loss=nn.CrossEntropyLoss())
    with pytest.raises(DataError, match="'y' holds the label 3"):
        est.fit(as_pandas(regression(3)).assign(y=3), callbacks=[Late()], **COLUMNS)


def test_shapes_that_would_broadcast_are_an_error():
    with pytest.raises(DataError, match=r"\(3, 3\).*\(3,\)"):
        estimator(model=classifier).fit(regression(3))


def test_several_labels_go_side_by_side_or_one_to_each_output():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.value, self.kind = nn.Linear(4, 1), nn.Linear(4, 3)

        def forward(self, x):
            return self.value(x), self.kind(x)

    def both(value, kind, amount, label):
        return functional.mse_loss(value, amount) + functional.cross_entropy(kind, label)

    data = {**regression(20), "k": classes(20)["y"]}
    cases = [
        (
            mlp(outputs=2),
            nn.MSELoss(),
            lambda o, y, k: functional.mse_loss(o, torch.stack([y, k], 1)),
        ),
        (TwoHeads(), both, lambda output, y, k: both(*output, y[:, None], k)),
    ]
    for model, loss, plain in cases:
        est = estimator(model=model, loss=loss)
        est.fit(as_pandas(data), feature_cols="x", label_cols=["y", "k"])
        assert_same_weights(est.get_model(), train_plainly(model, in_batches(data, 20), plain)[0])
    value, kind = est.predict(data).first()["prediction"]
    assert (value.shape, kind.shape) == ((20,), (20, 3))


def test_without_labels_the_loss_gets_none_and_a_feature_may_be_the_label():
    table, model = as_pandas(regression(10)), mlp(outputs=4)
    x = torch.as_tensor(regression(10)["x"])
    est = estimator(model=model, loss=lambda output, target: output.mean() * (target is None))
    found = est.evaluate(table, feature_cols="x")["val_loss"]
    assert found == pytest.approx(model(x).mean().item(), 1e-5)
    found = estimator(model=model).evaluate(table, feature_cols="x", label_cols="x")["val_loss"]
    assert found == pytest.approx(functional.mse_loss(model(x), x).item(), 1e-5)
    with pytest.raises(DataError, match="needs labels"):
        estimator().fit(table, feature_cols="x")


def test_a_model_that_gives_its_own_loss_and_logits(workers):
    class Own(nn.Linear):
        def forward(self, inputs, labels=None):
            logits = super().forward(inputs)
            loss = None if labels is None else functional.cross_entropy(logits, labels)
            return {"loss": loss, "logits": logits, "attentions": None}

    data, model = classes(20), Own(4, 3)
    est = estimator(workers, model=model, loss=None, metrics=Accuracy())
    est.fit(as_pandas(data), feature_cols={"inputs": "x"}, label_cols={"labels": "y"})
    plain = lambda output, y: functional.cross_entropy(output["logits"], y)  # noqa: E731
    assert_same_weights(est.get_model(), train_plainly(model, in_batches(data, 20), plain)[0])
    cells = est.predict(as_pandas(data)).first()["prediction"]
    assert list(cells[0]) == ["logits"]
    right = np.mean([cell["logits"].argmax() for cell in cells] == data["y"])
    assert est.evaluate(as_pandas(data))["Accuracy"] == right


GAPS = pd.DataFrame(
    {"n": pd.array([1, None, 3], "Int64"), "v": [[1.0, None], [3.0, 4.0], [5.0, 6.0]], "y": 1.0}
)


def test_null_and_nan_policies(workers):
    def echoed(policy):
        est = estimator(workers, model=Echo(), handle_invalid=policy)
        return est.predict(GAPS, feature_cols=["n", "v"]).first()["prediction"].tolist()

    nan = np.nan
    np.testing.assert_array_equal(echoed("keep"), [[1, 1, nan], [nan, 3, 4], [3, 5, 6]])
    np.testing.assert_array_equal(echoed("skip"), [[nan] * 3, [nan] * 3, [3, 5, 6]])
    np.testing.assert_array_equal(echoed({"n": -1, "v": 0.5}), [[1, 1, 0.5], [-1, 3, 4], [3, 5, 6]])
    with pytest.raises(DataError, match="Column 'v' has a null or NaN in 1 row"):
        echoed({"n": 0})
    est = estimator(workers, model=nn.Linear(3, 1), handle_invalid="skip")
    with pytest.warns(UserWarning, match="Skipped 2 of 3 rows"):
        assert est.fit(GAPS, feature_cols=["n", "v"], label_cols="y")[0]["num_samples"] == 1


def test_keep_is_an_error_for_an_integer_tensor():
    with pytest.raises(DataError, match=r"'n' holds nan.*integer tensor"):
        given(one, "n", GAPS, layer=nn.Embedding(4, 2), handle_invalid="keep")


@pytest.mark.parametrize(
    "setting", [{"dtypes": {"xx": torch.int64}}, {"handle_invalid": {"xx": 0}}]
)
def test_a_setting_for_an_unknown_column_is_an_error(setting):
    with pytest.raises(DataError, match=r"'xx'.*Did you mean 'x'"):
        estimator(**setting).fit(as_pandas(regression(3)), **COLUMNS)


def test_preprocess_gets_arrays_for_numeric_scalars_and_lists_for_all_else():
    seen = {}

    def preprocess(columns):
        seen.update(columns)
        return np.zeros((3, 1))

    table = GAPS.assign(text=["a", None, "c"], raw=[b"1", b"2", b"3"], small=np.int8([1, 2, 3]))
    est = estimator(model=Echo(), preprocess=preprocess, handle_invalid="keep")
    est.predict(table, feature_cols=["n", "v", "text", "raw", "small"])
    assert seen["small"].dtype == np.int8 and seen["n"].tolist() == [1, None, 3]
    assert (seen["text"], seen["raw"]) == (["a", None, "c"], [b"1", b"2", b"3"])
    assert seen["v"] == GAPS.v.tolist()


def test_ragged_rows_and_string_labels_train_through_preprocess(workers):
    def pad(columns):
        return pad_sequence([torch.tensor(row) for row in columns["x"]], batch_first=True)

    table = pd.DataFrame({"x": [[1, 1], [2, 2, 2], [1], [2, 2]] * 8, "y": ["no", "yes"] * 16})
    options = {"model": nn.EmbeddingBag(3, 2, padding_idx=0), "loss": nn.CrossEntropyLoss()}
    with pytest.raises(
        DataError, match=r"'x' has rows of different lengths: 1 and [23].*preprocess"
    ):
        estimator(workers, **options).fit(
            table.assign(y=0), feature_cols={"input": "x"}, label_cols="y"
        )
    est = estimator(
        workers,
        **options,
        metrics=Accuracy(),
        preprocess=pad,
        preprocess_labels=lambda columns: torch.tensor([y == "yes" for y in columns["y"]]),
    )
    est.fit(table, epochs=10, batch_size=4, **COLUMNS)
    assert est.evaluate(table)["Accuracy"] == 1
    padded = estimator(workers, model=Echo(), preprocess=pad).predict(table[:4], 1, "x")
    assert [np.ravel(row).tolist() for row in padded.first()["prediction"]] == table.x[:4].tolist()


def test_a_batch_too_wide_to_hold_is_refused_at_once():
    from pyspark.ml.linalg import SparseVector

    table = pd.DataFrame({"x": [SparseVector(2**30, [5], [1.0])] * 4, "y": 1.0})
    with pytest.raises(DataError, match=r"'x' has 1,073,741,824 values a row.*batch_size"):
        estimator().fit(table, **COLUMNS)
