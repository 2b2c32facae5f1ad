"""An error names its cause and the remedy, and shows the user's own frames."""

import threading

import numpy as np
import pandas as pd
import pytest
from torch import nn

from orca.errors import CheckpointError, DataError, WorkerError
from orca.learn.pytorch import TrainingOperator
from orca.learn.pytorch.callbacks import Callback, ModelCheckpoint
from tests.support import estimator, regression

DATA = regression(24)
TABLE = pd.DataFrame({"a": 1.0, "user": [0, 1, 2], "item": [1, 7, 2], "y": 0.0})
guard = weight = threading.Lock()


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 1)

    def forward(self, x):
        return self.first(x)


def test_a_shape_mistake_takes_a_few_lines_of_the_users_own(workers):
    with pytest.raises(WorkerError) as caught:
        estimator(workers, model=Tower()).fit(TABLE, feature_cols=["a", "user"], label_cols="y")
    first, *lines = str(caught.value).splitlines()
    assert "failed: RuntimeError: mat1 and mat2" in first and "from 'a', 'user'" in lines[0]
    assert "layer 'first', Linear(in_features=4" in lines[1] and "self.first(x)" in lines[4]
    assert "/orca/" not in str(caught.value) and "/torch/" not in str(caught.value)
    assert "orca/_training/loop.py" in caught.value.details


def test_orcas_frames_are_shown_on_request():
    with pytest.raises(WorkerError, match=r"orca/_training/loop\.py"):
        estimator(model=nn.Linear(3, 1), log_level="DEBUG").fit(DATA)


def test_an_error_that_led_to_another_is_shown_too():
    def model(config):
        try:
            return config["width"]
        except KeyError as error:
            raise ValueError("no width") from error

    with pytest.raises(WorkerError, match=r"(?s)ValueError: no width.*Before that came KeyError"):
        estimator(2, model=model).fit(DATA)


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(9, 1), nn.Embedding(5, 1)

    def forward(self, user, item):
        return self.users(user) * self.items(item)


@pytest.mark.parametrize(
    ("model", "table", "columns", "message"),
    [
        (Pairs(), TABLE, ["user", "item"], "Column 'item' holds the id 7, but .* ids 0 to 4"),
        (nn.EmbeddingBag(5, 1), TABLE, [["user", "item"]], "Column 'item' holds the id 7"),
        (Pairs(), TABLE.astype({"item": float}), ["user", "item"], '{"item": torch.int64}'),
    ],
)
def test_what_an_embedding_refuses_is_traced_to_its_column(model, table, columns, message):
    with pytest.raises(WorkerError, match=message):
        estimator(model=model).predict(table, feature_cols=columns)


def test_all_columns_of_text_are_named_at_once_and_a_null_one_is_filled_with_text():
    table = TABLE.assign(city="Oslo", plan=["pro", None, "free"])
    with pytest.raises(DataError, match=r"'city' is of type string.*Nor is 'plan'"):
        estimator().predict(table.dropna(), feature_cols=["city", "a", "plan"])
    with pytest.raises(DataError, match=r"handle_invalid={'plan': ''}"):
        estimator(preprocess=len).predict(table, feature_cols="plan")


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        ([1], "^validation_data must be"),
        (regression(0), "^validation_data has no rows"),
        (lambda config: [], "^validation_data has no rows"),
        ({"x": DATA["x"], "y": DATA["y"] * np.nan}, "^In validation_data: Column 'y' has a null"),
    ],
)
def test_bad_validation_data_is_called_by_its_name(validation, message):
    with pytest.raises((DataError, TypeError), match=message):
        estimator().fit(DATA, validation_data=validation)


def test_a_step_that_bypasses_the_wrapped_model_is_told_so():
    class Bypasses(TrainingOperator):
        def forward_batch(self, batch, batch_info):
            output = self.model.module(batch[0])
            return output, batch[1], self.criterion(output, batch[1])

    with pytest.raises(WorkerError, match="did not call the wrapped model") as caught:
        estimator(2, training_operator_cls=Bypasses).fit(DATA)
    assert "find_unused" not in str(caught.value)


def test_a_folder_that_cannot_be_written_is_refused_before_training(tmp_path):
    class Never(Callback):
        def before_run(self, runner):
            pytest.fail("Training began.")

    with pytest.raises(CheckpointError, match="Cannot write checkpoints to /proc/run"):
        estimator(model_dir="/proc/run").fit(DATA, callbacks=[Never()])
    with pytest.raises(CheckpointError, match="Cannot write checkpoints to /proc/run"):
        estimator().fit(DATA, callbacks=[Never(), ModelCheckpoint("/proc/run/m")])


def test_transform_says_which_kind_of_frame_it_was_given():
    with pytest.raises(TypeError, match=r"not a pandas DataFrame. Use predict"):
        estimator().transform(TABLE, "a")


def test_the_variable_that_cannot_be_pickled_is_named_and_no_namesake():
    def create(config, guards=(guard,)):
        nn.Linear(4, 1).weight.data.zero_()

    def nested(config):
        return lambda: [guard for _ in config]

    with pytest.raises(TypeError, match="It uses 'guards' -> 0, a lock"):
        estimator(2, model=create).fit(DATA)
    with pytest.raises(TypeError, match="It uses 'guard', a lock"):
        estimator(2, model=nested).fit(DATA)


def test_an_instance_that_cannot_be_copied_is_named_with_its_attribute():
    model = Tower()
    model.first.guard = guard
    with pytest.raises(TypeError, match=r"model \(Tower\) cannot be copied.*'first' -> 'guard'"):
        estimator(model=model)
