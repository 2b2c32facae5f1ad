"""Compare TableNet with gradient boosting on public tables: AUC for classes, and else R².

Every fifth row is held out. The tables come from packages that pip downloads.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
from benchmarks.public_tables import TABLES
from pyspark.ml import Pipeline, classification, feature, regression
from sklearn import ensemble, metrics

from orca import OrcaContext
from orca.learn.pytorch import Estimator
from orca.table import TableEncoder, TableNet


def tablenet(train, test, classes, batch_size):
    task = "classification" if classes else "regression"
    parts = {"model": TableNet, "encoder": TableEncoder(), "task": task}
    with Estimator.from_torch(**parts, backend="local", seed=0, use_tqdm=False) as estimator:
        estimator.fit(train, epochs=10, batch_size=batch_size, label_cols="y")
        found = estimator.predict(test, batch_size=1024).concat_to_pdf()
    return np.stack(found.probability)[:, 1] if classes else found.prediction


def with_codes(table):
    """Return text as categories, and as their numbers where they are too many for the trees."""
    text = table.select_dtypes(object).astype("category")
    coded = {name: c if len(c.cat.categories) < 250 else c.cat.codes for name, c in text.items()}
    return table.assign(**coded)


def boosting(train, test, classes):
    kind = getattr(ensemble, f"HistGradientBoosting{'Classifier' if classes else 'Regressor'}")
    model = kind(max_iter=500, early_stopping=True, random_state=0)
    model.fit(train.drop(columns="y"), train.y)
    rows = test.drop(columns="y")
    return model.predict_proba(rows)[:, 1] if classes else model.predict(rows)


def spark_gbt(train, test, classes):
    names = [f"c{place}" for place in range(train.shape[1] - 1)]
    text = [n for n, kind in zip(names, train.dtypes, strict=False) if kind == "category"]
    frames = []
    for table in train, test:
        columns = [c.cat.codes if c.dtype == "category" else c for _, c in table.items()]
        rows = np.nan_to_num(np.column_stack(columns).astype(float), nan=-1)
        frames.append(OrcaContext.get_spark_session().createDataFrame(rows, [*names, "label"]))
    indexed = [f"{name}i" if name in text else name for name in names]
    trees = classification.GBTClassifier if classes else regression.GBTRegressor
    stages = [
        feature.StringIndexer(
            inputCols=text, outputCols=[f"{n}i" for n in text], handleInvalid="keep"
        ),
        feature.VectorAssembler(inputCols=indexed, outputCol="features"),
        trees(maxIter=100, maxBins=256, seed=0),
    ]
    scored = Pipeline(stages=stages).fit(frames[0].repartition(2).cache()).transform(frames[1])
    found = scored.select("probability" if classes else "prediction").collect()
    return [row[0][1] if classes else row[0] for row in found]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"some of {', '.join(TABLES)}; all by default")
    parser.add_argument("--data", type=Path, help="a folder in which to keep the packages")
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[32, 256])
    parser.add_argument("--no-spark", action="store_true", help="leave out Spark ML's trees")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Column ")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.tables or TABLES:
            table = TABLES[name](arguments.data or Path(scratch)).reset_index(drop=True)
            held, classes = table.index % 5 == 0, table.y.dtype == bool
            raw, coded = ((each[~held], each[held], classes) for each in (table, with_codes(table)))
            found = {f"TableNet at {size}": tablenet(*raw, size) for size in arguments.batch_sizes}
            found["boosting"] = boosting(*coded)
            found |= {} if arguments.no_spark else {"Spark's GBT": spark_gbt(*coded)}
            score = metrics.roc_auc_score if classes else metrics.r2_score
            cells = (f"{key} {score(table.y[held], each):.3f}" for key, each in found.items())
            print(f"{name}, {len(table):,} rows:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
