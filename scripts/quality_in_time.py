"""Compare TableNet with LightGBM and a constant on rows that come after the training rows.

The flights are cut at the first of a month. The made-up series are tested on their next year.
"""

import argparse
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn import metrics

from orca.learn.pytorch import Estimator
from orca.table import TableEncoder, TableNet

FLIGHTS = Path(__file__).resolve().parent.parent / "data" / "flights.parquet"
# The size of each effect in a series. The trend is for a year, and a shock lasts one day.
SERIES = {
    "shocks": {"shocks": 1},
    "season": {"season": 1, "shocks": 0.5},
    "trend": {"trend": 1, "shocks": 0.5},
}


def tablenet(train, test, task, seed):
    parts = {"model": TableNet, "encoder": TableEncoder(), "task": task}
    with Estimator.from_torch(**parts, backend="local", seed=seed, use_tqdm=False) as estimator:
        estimator.fit(train, epochs=3, batch_size=256, label_cols="y")
        found = estimator.predict(test, batch_size=4096).concat_to_pdf()
    if task == "classification":
        return np.stack(found.probability)[:, 1]
    return found.prediction


def with_parts(table):
    """Return the features for the trees: text as categories, and the time as its parts."""
    features = table.drop(columns=["time", "y"])
    for name in features.select_dtypes(exclude="number"):
        features[name] = features[name].astype("category")
    for part in "year", "month", "day", "weekday", "dayofyear", "hour":
        features[part] = getattr(table.time.dt, part)
    return features


def boosting(table, held, task):
    features = with_parts(table)
    kind = lightgbm.LGBMClassifier if task == "classification" else lightgbm.LGBMRegressor
    model = kind(n_jobs=1, verbose=-1).fit(features[~held], table.y[~held])
    if task == "classification":
        return model.predict_proba(features[held])[:, 1]
    return model.predict(features[held])


def compare(title, table, held, task, seeds):
    """Print each contender's scores on the held rows: the mean over the seeds, and the range."""
    train = table[~held]
    test = table[held]
    predictions = {
        "TableNet": [tablenet(train, test, task, seed) for seed in range(seeds)],
        "LightGBM": [boosting(table, held, task)],
        "constant": [np.full(len(test), train.y.mean())],
    }
    scorers = {"MSE": metrics.mean_squared_error}
    if task == "classification":
        scorers = {"AUC": metrics.roc_auc_score, "log loss": metrics.log_loss}
    for score, scorer in scorers.items():
        cells = []
        for name, runs in predictions.items():
            found = [scorer(test.y, each) for each in runs]
            spread = f" ({min(found):.3f} to {max(found):.3f})" if len(found) > 1 else ""
            cells.append(f"{name} {np.mean(found):.3f}{spread}")
        print(f"{title}, {score}:", ", ".join(cells), flush=True)


def flights():
    table = pd.read_parquet(FLIGHTS).rename(columns={"departure": "time"})
    return table.assign(y=table.pop("late") == "yes")


def series(years, trend=0, season=0, shocks=0):
    """Return 30,000 rows of so many years, then a year more, and which rows are of that year."""
    random = np.random.default_rng(0)
    trained_days = round(365 * years)
    earlier = random.integers(trained_days, size=30_000)
    later = trained_days + random.integers(365, size=10_000)
    day = np.concatenate([earlier, later])
    x = random.normal(size=len(day))
    y = x + 0.5 * (day % 7 < 2) + random.normal(0, 0.5, len(day))
    y += trend * day / 365 + season * np.sin(2 * np.pi * day / 365.25)
    y += shocks * random.normal(size=trained_days + 365)[day]
    time = pd.Timestamp("2021-01-01") + pd.to_timedelta(day, "D")
    return pd.DataFrame({"time": time, "x": x, "y": y}), day >= trained_days


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--months", type=int, nargs="*", default=[7, 10, 11], help="the cuts")
    parser.add_argument("--years", type=float, nargs="*", default=[1, 2, 3], help="of the series")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    table = flights()
    for month in arguments.months:
        held = table.time >= pd.Timestamp(2013, month, 1, tz="America/New_York")
        compare(f"flights from month {month}", table, held, "classification", arguments.seeds)
    held = np.random.default_rng(0).random(len(table)) < 0.2
    compare("flights at random", table, held, "classification", arguments.seeds)
    for name, effects in SERIES.items():
        for years in arguments.years:
            table, held = series(years, **effects)
            compare(f"{name}, {years:g} years", table, held, "regression", arguments.seeds)


if __name__ == "__main__":
    main()
