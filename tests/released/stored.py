"""What is done with the stored files: once when they are recorded, and again by the tests."""

import contextlib
import posixpath

import fsspec
import torch

from orca.learn import metrics
from orca.learn.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from tests.released import parts, runs
from tests.released.user_program import Drifts, Scores

# ModelCheckpoint keeps the locations of its files, which must mean the same on any machine.
FOLDER = "memory://released"
# The best epoch is the second, and patience runs out in the fifth.
SCORES = (3.0, 1.0, 2.0, 4.0, 1.5, 0.5, 0.25)
# Ranks to a step in the middle of the fourth epoch.
STOPS = {1: 14, 2: 7}


@contextlib.contextmanager
def folder():
    memory = fsspec.filesystem("memory")
    try:
        yield memory
    finally:
        with contextlib.suppress(FileNotFoundError):
            memory.rm(FOLDER, recursive=True)


def names_in(memory, name):
    return sorted(map(posixpath.basename, memory.ls(f"{FOLDER}/{name}", detail=False)))


def watched_fit(memory, workers, model_dir=None):
    """Run, or resume from ``model_dir``, a fit in which each callback's state shows."""
    options = {"model": parts.normalised, "optimizer": parts.adam, "scheduler_creator": parts.decay}
    options |= {"training_operator_cls": Drifts, "accumulate_steps": 2}
    callbacks = [
        Scores(SCORES),
        EarlyStopping("score", patience=3, mode="min"),
        ModelCheckpoint(f"{FOLDER}/best/{{epoch}}", monitor="score", mode="min", keep=2),
        ModelCheckpoint(f"{FOLDER}/steps/{{iter}}", by_epoch=False),
    ]
    # A resumed fit takes its seed from the checkpoint.
    resuming = {} if model_dir is None else {"model_dir": model_dir, "seed": None}
    est = runs.estimator(workers, **options, **resuming)
    arguments = {"validation_data": parts.regression(9, 1), "resume": bool(resuming)}
    result = runs.fitted(est, parts.regression(45), 7, 6, callbacks=callbacks, **arguments)
    # EarlyStopping has gone back to the best weights, so the last ones come from a file.
    steps = sum(-(-each["batch_count"] // 2) for each in result["history"])
    reader = runs.estimator(1, **options)
    reader.load(f"{FOLDER}/steps/iter={steps}.ckpt")
    return result | {"last weights": runs.weights_of(reader), "kept": names_in(memory, "best")}


def train_on(trainer):
    """Go on with a RaySGD trainer, past the end of the pass that it is in."""
    history = [trainer.train(num_steps=steps) for steps in (2, 4)]
    return {"history": history, "weights": runs.weights_of(trainer)}


def use_classes(classes):
    est = runs.estimator(1, training_operator_cls=classes["operator"])
    callbacks = [classes["callback"], classes["stopper"]()]
    return runs.fitted(est, parts.regression(20), 5, 6, callbacks=callbacks)


def builtin_callbacks():
    best = ModelCheckpoint(f"{FOLDER}/best/{{epoch}}", monitor="score", mode="min", keep=2)
    return [EarlyStopping("score", patience=2, mode="min", min_delta=0.125), best]


def use_callbacks(memory, callbacks):
    listed = [Scores(SCORES), *callbacks]
    result = runs.fitted(runs.estimator(1), parts.regression(20), 7, 6, callbacks=listed)
    return result | {"kept": names_in(memory, "best")}


def new_metrics():
    return {
        "accuracy": metrics.Accuracy(from_logits=True, threshold=0.75),
        "auc": metrics.AUC(from_logits=True),
        "f1": metrics.F1Score(from_logits=True),
        "entropy": metrics.BinaryCrossEntropy(from_logits=True),
        "mae": metrics.MAE(),
    }


def scored_batch(seed):
    scores, noise = torch.as_tensor(parts.numbers(2, 24, 1, seed=seed))
    return scores, (scores + noise > 0).float()


def use_metrics(by_name):
    """Add a batch to what the metrics hold, and then hand them to an estimator."""
    result = {"before": {name: each.compute() for name, each in by_name.items()}}
    for each in by_name.values():
        each(*scored_batch(1))
    result["after"] = {name: each.compute() for name, each in by_name.items()}
    data = parts.regression(20)
    with runs.estimator(1, loss=torch.nn.BCEWithLogitsLoss(), metrics=by_name) as est:
        result["evaluation"] = est.evaluate({"x": data["x"], "y": (data["y"] > 0).astype("f4")})
    return result
