"""Boosted trees to compare with. Each function returns probabilities by class, or numbers."""

import catboost
import lightgbm
import optuna
import torch
from sklearn.model_selection import train_test_split

TRIALS = 30


def default_catboost(features, labels, test):
    """Train CatBoost with its defaults."""
    text = list(features.select_dtypes(object))
    kind = catboost.CatBoostRegressor if labels.dtype == float else catboost.CatBoostClassifier
    model = kind(
        cat_features=text,
        thread_count=torch.get_num_threads(),
        verbose=False,
        allow_writing_files=False,
    )
    missing = dict.fromkeys(text, "missing")
    model.fit(features.fillna(missing), labels)
    predict = model.predict if labels.dtype == float else model.predict_proba
    return predict(test.fillna(missing))


def tuned_lightgbm(features, labels, test):
    """Search on a fifth of the rows with early stopping, and train the best trial on all rows."""
    features = features.astype(dict.fromkeys(features.select_dtypes(object), "category"))
    test = test.astype(features.select_dtypes("category").dtypes.to_dict())
    fixed = {"verbose": -1, "seed": 0, "bagging_freq": 1, "feature_pre_filter": False}
    fixed["num_threads"] = torch.get_num_threads()
    fixed |= _objective(labels)
    if labels.dtype != float:
        labels = labels.astype("category").cat.codes
    fitted, held, fitted_labels, held_labels = train_test_split(
        features, labels, test_size=0.2, random_state=0
    )
    training = lightgbm.Dataset(fitted, fitted_labels, params=fixed)
    validation = lightgbm.Dataset(held, held_labels, reference=training)

    def score(trial):
        stopping = lightgbm.early_stopping(50, verbose=False)
        settings = fixed | _suggest(trial)
        model = lightgbm.train(settings, training, 2000, [validation], callbacks=[stopping])
        trial.set_user_attr("trees", model.best_iteration)
        (loss,) = model.best_score["valid_0"].values()
        return loss

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(score, n_trials=TRIALS)
    trees = study.best_trial.user_attrs["trees"]
    model = lightgbm.train(fixed | study.best_params, lightgbm.Dataset(features, labels), trees)
    return model.predict(test)


def _objective(labels):
    if labels.dtype == float:
        return {"objective": "regression"}
    if labels.nunique() == 2:
        return {"objective": "binary"}
    return {"objective": "multiclass", "num_class": labels.nunique()}


def _suggest(trial):
    return {
        "learning_rate": trial.suggest_float("learning_rate", 0.01, 0.2, log=True),
        "num_leaves": trial.suggest_int("num_leaves", 4, 256, log=True),
        "min_data_in_leaf": trial.suggest_int("min_data_in_leaf", 2, 100, log=True),
        "feature_fraction": trial.suggest_float("feature_fraction", 0.4, 1.0),
        "bagging_fraction": trial.suggest_float("bagging_fraction", 0.5, 1.0),
        "lambda_l2": trial.suggest_float("lambda_l2", 1e-3, 30, log=True),
        "cat_smooth": trial.suggest_float("cat_smooth", 1, 100, log=True),
    }
