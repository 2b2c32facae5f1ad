"""Records what tests/released holds later releases to, from whichever orca Python imports.

To record a release other than the checkout, put a folder with only its ``orca`` on PYTHONPATH.
Files that exist are left alone, as a recording must not follow the code that it checks.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import cloudpickle
import torch

import orca
from orca.learn.pytorch import AverageMeter, AverageMeterCollection, TrainingOperator
from orca.learn.pytorch.callbacks import Callback

sys.path.append(str(Path(__file__).resolve().parent.parent))  # Last, so that PYTHONPATH wins.

from tests.released import models, parts, products, recordings, runs, stored, surface


def require_same_orca_on_workers():
    expected = Path(orca.__file__).resolve()

    class Checks(TrainingOperator):
        def setup(self, config):
            found = Path(sys.modules["orca"].__file__).resolve()
            if found != expected:
                raise RuntimeError(f"A worker imports {found}, and the driver {expected}.")

    runs.fitted(runs.estimator(2, training_operator_cls=Checks), parts.regression(4))


def record_canary(path):
    torch.save(recordings.canary(), path)


def record_runs(path):
    torch.save({name: run.function(run.workers) for name, run in runs.RUNS.items()}, path)


def record_surface(path):
    path.write_text(json.dumps(surface.describe(), indent=1, sort_keys=True) + "\n")


def checkpoints():
    """Yield a name, the bytes of a checkpoint, and how the run that wrote it ended."""
    for ranks, step in stored.STOPS.items():
        with stored.folder() as memory:
            outcome = stored.watched_fit(memory, ranks)
            content = memory.cat_file(f"{stored.FOLDER}/steps/iter={step}.ckpt")
        yield f"mid-epoch-{ranks}", content, outcome
    trainer = runs.raysgd_trainer(2)
    trainer.train(num_steps=7)  # Two steps into the second pass.
    content = Path(trainer.save("raysgd.ckpt")).read_bytes()
    yield "raysgd", content, stored.train_on(trainer)
    trainer.shutdown()


def as_main_program(name):
    """Run a file as a user's script, and return what it defines."""
    program = {"__name__": "__main__"}
    exec(compile((recordings.HERE / name).read_text(), "program.py", "exec"), program)
    return program


def pickles():
    """Yield a name, the bytes of a pickle, and what using the original gave."""
    program = as_main_program("user_program.py")
    classes = {"operator": program["Drifts"], "stopper": program["Impatient"]}
    classes["callback"] = program["Scores"](stored.SCORES)
    yield "subclasses", cloudpickle.dumps(classes), stored.use_classes(classes)

    callbacks, taken = stored.builtin_callbacks(), []

    class Pickles(Callback):
        def after_train_epoch(self, runner):
            taken.append(cloudpickle.dumps(callbacks))

    with stored.folder() as memory:
        stored.use_callbacks(memory, [*callbacks, Pickles()])
    with stored.folder() as memory:
        yield "callbacks", taken[-1], stored.use_callbacks(memory, callbacks)

    metrics = stored.new_metrics()
    for each in metrics.values():
        each(*stored.scored_batch(0))
    yield "metrics", cloudpickle.dumps(metrics), stored.use_metrics(metrics)

    meter, collection = AverageMeter(), AverageMeterCollection()
    meter.update(1, 3)
    meter.update(5)
    collection.update({"loss": 2.0, "note": "first"}, 6)
    yield "meters", cloudpickle.dumps([meter, collection]), None

    with runs.estimator(1) as est:
        history = est.fit(parts.regression(20), 2, validation_data=parts.regression(5, 1))
    yield "history", cloudpickle.dumps(history), list(history)


def record_stored_files(path):
    folder, outcomes = recordings.formats_of(orca.__version__), {"python": sys.version_info[:2]}
    folder.mkdir(exist_ok=True)
    local = [recordings.HERE.parents[1], Path(orca.__file__).parent, Path.cwd(), sys.prefix]
    for suffix, files in (("ckpt", checkpoints()), ("pickle", pickles())):
        for name, content, outcome in files:
            if leaked := [each for each in local if str(each).encode() in content]:
                raise RuntimeError(f"{name}.{suffix} would hold the path {leaked[0]}.")
            (folder / f"{name}.{suffix}").write_bytes(content)
            outcomes[name] = outcome
    torch.save(outcomes, path)


def record_products(path):
    folder = recordings.formats_of(orca.__version__)
    rows = products.requests()
    outcomes = {}

    def export(estimator, name):
        estimator.export(folder / name)
        outcomes[name] = products.outputs(orca.load_model(folder / name).predict(rows))

    for task in products.LABELS:
        estimator = products.table_estimator(task, model_dir=task)
        history = products.fit_table(estimator, task)
        shutil.copy(estimator.latest_checkpoint(task), folder / f"{task}.ckpt")
        outputs = products.outputs(estimator.predict(rows).concat_to_pdf())
        outcomes[task] = {"history": list(history), "outputs": outputs}
        export(estimator, f"export-{task}")

    (folder / "encoder.pickle").write_bytes(cloudpickle.dumps(estimator.encoder))
    encoded = estimator.encoder.transform(rows)
    outcomes["encoder"] = {name: [each.tolist() for each in encoded[name]] for name in encoded}

    own = products.table_estimator("classification", as_main_program("user_model.py")["Shallow"])
    products.fit_table(own, "classification")
    export(own, "export-own-class")

    trials = products.searched(folder, trials=2).get_trials()
    outcomes["search"] = trials[["lr", "score"]].to_dict("list")
    path.write_text(json.dumps(outcomes) + "\n")


def record_models(path):
    folder = recordings.formats_of(orca.__version__)
    answers = {}
    for name, each in models.MODELS.items():
        with each.make(f"run-{name}") as model:
            each.fit(model)
            answers[name] = each.answer(model)
            # Zipped, as a Text's tables take megabytes of zeros.
            shutil.make_archive(folder / f"export-{name}", "zip", model.export(name))
            models.estimator_of(model).save(folder / f"{name}.ckpt")
    path.write_text(json.dumps(answers) + "\n")


def main():
    print(f"Recording orca {orca.__version__} from {Path(orca.__file__).resolve().parent}")
    folder = recordings.HERE / orca.__version__
    recorders = {
        folder / "canary.pt": record_canary,
        folder / "runs.pt": record_runs,
        folder / "surface.json": record_surface,
        folder / "outcomes.pt": record_stored_files,
        folder / "products.json": record_products,
        folder / "models.json": record_models,
    }
    torch.set_num_threads(1)
    # Ray's workers import from the working directory, which may hold another orca.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        orca.init_orca_context(cores=4, master="local[2]")
        try:
            require_same_orca_on_workers()
            for path, record in recorders.items():
                if path.exists():
                    print(f"Kept {path}")
                    continue
                path.parent.mkdir(exist_ok=True)
                record(path)
                print(f"Wrote {path}")
        finally:
            orca.stop_orca_context()


if __name__ == "__main__":
    main()
