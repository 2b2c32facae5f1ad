import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from pyspark.ml import Pipeline, PipelineModel, evaluation
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from sklearn.metrics import roc_auc_score
from torch import nn

import orca
from orca._workers.backends.ray.pool import Pool
from orca.data import WorkerCache
from orca.errors import CheckpointError, DataError
from orca.learn.metrics import MAE
from orca.learn.pytorch.callbacks import DriverCallback, EarlyStopping
from orca.ml import TorchEstimator, TorchModel
from tests.support import ROOT, assert_same_weights, estimator, run_program, sgd, wait_until


@pytest.fixture
def table(spark):
    points = spark.range(0, 300, 1, 2).selectExpr("sin(id) a", "cos(3 * id) b")
    return points.selectExpr("*", "2 * a - b value", "if(a > b, 'up', 'down') side")


def assembled(*stages):
    return Pipeline(stages=[VectorAssembler(inputCols=["a", "b"], outputCol="features"), *stages])


def stepper(model, config):
    return torch.optim.Adam(model.parameters(), config.get("lr", 0.1))


@pytest.mark.long
def test_cross_validation_over_epochs_batch_size_and_config(table, ray_cluster, tmp_path):
    import ray

    Pool.of(ray_cluster).release_idle()  # Those of earlier tests.
    stage = TorchEstimator(model=nn.Linear(2, 1), optimizer=stepper, labelCol="value", numWorkers=2)
    good = {stage.epochs: 10, stage.batchSize: 8, stage.config: {"lr": 0.1}}
    worse = [{stage.epochs: 1}, {stage.batchSize: 300}, {stage.config: {"lr": 1e-4}}]
    grid = [ParamGridBuilder().baseOn(good | change).build()[0] for change in [*worse, {}]]
    evaluator = evaluation.RegressionEvaluator(labelCol="value")
    search = CrossValidator(
        estimator=assembled(stage),
        estimatorParamMaps=grid,
        evaluator=evaluator,
        numFolds=2,
        parallelism=2,
    )
    found = search.fit(table)
    assert min(found.avgMetrics[:3]) > 5 * found.avgMetrics[3]
    wait_until(lambda: ray.available_resources().get("CPU") == 4)
    found.save(str(tmp_path / "search"))
    loaded = CrossValidatorModel.load(str(tmp_path / "search"))
    assert evaluator.evaluate(loaded.transform(table)) < 0.05
    assert loaded.getEstimator().getStages()[1].getOrDefault("numWorkers") == 2


@pytest.mark.parametrize(("scores", "loss"), [(2, None), (1, nn.BCEWithLogitsLoss())])
def test_classification_columns_suit_sparks_evaluators(table, ray_cluster, scores, loss):
    stage = TorchEstimator(
        model=nn.Linear(2, scores), optimizer=stepper, loss=loss, task="classification", seed=0
    ).setParams(predictionCol="the.class", epochs=3)
    model = assembled(StringIndexer(inputCol="side", outputCol="label"), stage).fit(table)
    scored = model.transform(table).withColumnRenamed("the.class", "prediction").cache()
    expected = {"prediction": "double", "rawPrediction": "vector", "probability": "vector"}
    assert dict(scored.dtypes[-3:]) == expected
    rows = scored.collect()
    area = roc_auc_score([row.label for row in rows], [row.probability[1] for row in rows])
    assert evaluation.BinaryClassificationEvaluator(numBins=0).evaluate(scored) == pytest.approx(
        area
    )
    assert evaluation.MulticlassClassificationEvaluator().evaluate(scored) > 0.9
    assert all(row.prediction == np.argmax(row.probability) for row in rows)
    assert all(sum(row.probability) == pytest.approx(1) for row in rows)


@pytest.mark.long
def test_a_saved_pipeline_scores_in_a_new_process_without_ray(table, ray_cluster, tmp_path):
    class Mine(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    model = assembled(TorchEstimator(model=Mine(2, 1), labelCol="value")).fit(table)
    model.save(str(tmp_path / "pipeline"))
    program = ROOT / "tests/ml/programs/score_without_ray.py"
    assert float(run_program(tmp_path, program).stdout) == pytest.approx(
        model.transform(table).first().prediction
    )


def test_a_pipeline_of_format_version_1_opens(table, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "formats" / "pipeline-v1", tmp_path / "pipeline")
    model = PipelineModel.load(str(folder))
    rows = model.transform(table.selectExpr("array(a, b) features", "value")).collect()
    assert [row.prediction for row in rows] == pytest.approx([row.value for row in rows], abs=1e-6)
    (stage,) = folder.glob("stages/*")
    (file,) = stage.glob("metadata/part-*")
    file.write_text(json.dumps({**json.loads(file.read_text()), "orcaFormatVersion": 3}))
    with pytest.raises(CheckpointError, match="Upgrade orca"):
        TorchModel.load(str(stage))


def test_an_unknown_task():
    with pytest.raises(ValueError, match="task must be one of"):
        TorchEstimator(task="ranking")


def test_weights_validation_and_early_stopping_are_those_of_the_estimator(spark, tmp_path):
    columns = (
        "array(sin(id), cos(id)) features",
        "id % 3 label",
        "id % 5 w",
        "id % 4 = 0 `held.out`",
    )
    df, epochs = spark.range(0, 80, 1, 1).selectExpr(*columns), []
    given = {"model": nn.Linear(2, 1), "optimizer": sgd, "metrics": MAE(), "seed": 0}
    stopper = EarlyStopping("val_mae", patience=1, min_delta=0.05)
    stage = TorchEstimator(
        **given, epochs=30, weightCol="w", validationIndicatorCol="held.out", callbacks=[stopper]
    )
    stage.save(str(tmp_path / "stage"))
    stage = TorchEstimator.load(str(tmp_path / "stage"))
    fitted = stage.setParams(callbacks=[stopper, DriverCallback(epochs.append)]).fit(df)
    est, train, held_out = estimator(**given), df.where("not `held.out`"), df.where("`held.out`")
    columns = {"feature_cols": "features", "label_cols": "label", "weight_col": "w"}
    history = est.fit(train, 30, validation_data=held_out, callbacks=stopper, **columns)
    assert len(epochs) == len(history) < 30 and epochs[0]["val_num_samples"] == 20
    assert_same_weights(fitted.module, est.get_model())
    with pytest.raises(DataError, match="'w' is of type bigint"):
        stage.setParams(validationIndicatorCol="w").fit(df)


def test_an_unfitted_stage_is_saved_with_and_without_its_optional_columns(spark, tmp_path):
    stage = TorchEstimator(model=nn.Linear(2, 1), weightCol="w")
    stage.save(str(tmp_path / "stage"))
    loaded = TorchEstimator.load(str(tmp_path / "stage"))
    names = ("weightCol", "validationIndicatorCol", "seed")
    assert [loaded.getOrDefault(name) for name in names] == ["w", None, None]


def vectors(table, *names):
    return VectorAssembler(inputCols=names, outputCol="features").transform(table)


def test_the_values_of_an_assembled_vector_are_matched_by_name(table, ray_cluster, tmp_path):
    trained, swapped = vectors(table, "a", "b"), vectors(table, "b", "a")
    stage = TorchEstimator(model=nn.Linear(2, 1), labelCol="value").fit(trained)
    stage.save(str(tmp_path / "stage"))
    est = estimator(model=nn.Linear(2, 1))
    est.fit(trained, feature_cols="features", label_cols="value")
    inputs = torch.tensor(table.select("a", "b").collect())
    for model, module in (
        (TorchModel.load(str(tmp_path / "stage")), stage.module),
        (est, est.get_model()),
        (orca.load_model(est.export(tmp_path / "export")), est.get_model()),
    ):
        scored = model.transform(swapped).toPandas()
        np.testing.assert_allclose(scored.prediction, module(inputs).detach()[:, 0], atol=1e-6)
        assert list(scored) == [*swapped.columns, "prediction"]
        assert list(scored.features[1]) == [scored.b[1], scored.a[1]]
        with pytest.raises(DataError, match="has 'b' in another place"):
            model.transform(vectors(table, "b", "value"))
    assert est.evaluate(WorkerCache(swapped)) == est.evaluate(trained)


def test_a_label_that_was_assembled_into_the_features_is_refused(table):
    stage = TorchEstimator(model=nn.Linear(2, 1), labelCol="value")
    with pytest.raises(DataError, match="'value' is among the values of the vector 'features'"):
        stage.fit(vectors(table, "a", "value"))


def test_a_stage_of_format_version_2_opens_unless_it_is_damaged(table, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "formats" / "stage-v2", tmp_path / "stage")
    rows = TorchModel.load(str(folder)).transform(vectors(table, "b", "a")).collect()
    assert [row.prediction for row in rows] == pytest.approx([row.value for row in rows], abs=1e-6)
    (file,) = folder.glob("data/*.parquet")
    pieces = pd.read_parquet(file)
    one, two = np.float32(-1).tobytes(), np.float32(-2).tobytes()
    pieces.assign(content=[each.replace(one, two) for each in pieces.content]).to_parquet(file)
    with pytest.raises(CheckpointError, match="is damaged"):
        TorchModel.load(str(folder))


def test_a_saved_stage_holds_no_secret_of_its_config(table, ray_cluster, tmp_path):
    def model(config):
        module = nn.Linear(2, 1)
        module.login = config["db_password"]
        return module

    stage = TorchEstimator(model=model, config={"db_password": "hunter2-x"}, labelCol="value")
    for name, each in (("unfitted", stage), ("fitted", stage.fit(vectors(table, "a", "b")))):
        each.save(str(tmp_path / name))
        assert b"hunter2-x" not in b"".join(pd.read_parquet(tmp_path / name / "data").content)
