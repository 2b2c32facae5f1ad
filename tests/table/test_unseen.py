"""Training batches carry the ids for unseen and null, so that users' own embeddings learn them."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from orca.table import Categorical, Hashed, TableEncoder, TableInput
from tests.support import assert_same_weights, sgd
from tests.table.tables import Plain, as_frame, customers, stacked, table_estimator

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Ratings(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.users = nn.Embedding(config["encoder"].cardinalities[0], 32)
        self.head = nn.Linear(32, 1)

    def forward(self, numbers, categories):
        return self.head(self.users(categories[:, 0]))


@pytest.mark.parametrize(
    ("users", "kind"), [(2, Categorical()), (40, Categorical()), (40, Hashed(4))]
)
def test_an_own_embedding_scores_new_and_null_users_like_the_known(users, kind):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"user": random.integers(users, size=2000), "y": random.normal(4, 0.1, 2000)}
    )
    est = table_estimator(model=Ratings, encoder=TableEncoder({"user": kind}), task="regression")
    est.fit(rows, 5, label_cols="y")
    found = as_frame(est.predict(pd.DataFrame({"user": [0, 999, None]}))).prediction
    np.testing.assert_allclose(found, 4, atol=0.5)


def batches_of(frame, epochs=1, batch_size=500, config=None, **options):
    """Return the ids that training and validation give the model, and the encoder's own."""
    seen = {True: [], False: []}

    class Notes(nn.Linear):
        def forward(self, numbers, categories, tags):
            seen[self.training].append(torch.cat([categories, tags], 1))
            return super().forward(numbers)

    est = table_estimator(model=lambda config: Notes(2, 2), config=config or {}, **options)
    est.fit(frame, epochs, batch_size, label_cols="y", shuffle=False, validation_data=frame)
    rows = est.encoder.transform(frame)
    own = np.hstack([stacked(rows.categories), stacked(rows.tags)])
    trained = torch.cat(seen[True]).numpy().reshape(epochs, *own.shape)
    validated = torch.cat(seen[False]).numpy().reshape(epochs, *own.shape)
    return trained, validated, own


def table(rows):
    plans = np.resize(["free", "pro"], rows)
    return pd.DataFrame(
        {
            "x": np.linspace(0, 1, rows),
            "plan": plans,
            "city": np.resize(np.array(["Oslo", "Rome", None]), rows),
            "tags": [["a", "b"][: number % 3] for number in range(rows)],
            "y": plans,
        }
    )


def test_only_training_has_ids_replaced_and_other_ones_in_each_epoch():
    (first, second), validated, own = batches_of(table(4000), epochs=2)
    assert (validated == own).all()
    changed = first != own
    assert changed[:, 0].mean() == pytest.approx(100 / 4000, rel=0.3)
    assert (changed & (second != own)).sum() < changed.sum() / 5
    assert set(first[changed[:, 0], 0]) == {0, 1}
    # Real nulls train the id 0 of "city", and a list's filling stays where it is.
    assert set(first[:, 1:][changed[:, 1:]]) == {1}
    assert not changed[own == 0].any()


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 77},
        {"config": {"pin_memory": False}},
        {"preprocess": dict},
        {"preprocess": dict, "preprocess_workers": 1},
    ],
)
def test_the_same_ids_are_replaced_however_the_batches_are_made(options):
    frame = table(600)
    expected, _, own = batches_of(frame, 2)
    assert (expected != own).any()
    np.testing.assert_array_equal(batches_of(frame, 2, **options)[0], expected)


def test_the_same_ids_are_replaced_in_rows_beyond_memory():
    frame = table(60_000)
    expected = batches_of(frame, batch_size=2000)[0]
    found = batches_of(frame, batch_size=2000, worker_memory="1m")[0]
    np.testing.assert_array_equal(found, expected)


def test_it_can_be_turned_off():
    trained, _, own = batches_of(table(600), encoder=TableEncoder(train_unseen=False))
    assert (trained == own).all()


def test_two_workers_replace_the_ids_that_one_does():
    models = []
    for workers in 1, 2:
        with table_estimator(workers, model=Plain, optimizer=sgd) as est:
            est.fit(customers(), 2, 60 // workers, shuffle=False, label_cols="churned")
        models.append(est.get_model())
    assert_same_weights(*models)


def test_tableinput_draws_no_random_numbers():
    encoder = TableEncoder().fit(table(60), ["x", "plan"])
    layer = TableInput(encoder)
    inputs = torch.zeros(500, 2), torch.full((500, 1), 2)
    assert torch.equal(layer.train()(*inputs), layer.eval()(*inputs))
