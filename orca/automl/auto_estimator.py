"""The AutoEstimator, which checks a search's arguments, runs it and returns its results."""

import contextlib
import copy
import dataclasses
import functools
import importlib.util
import inspect
import numbers
import pickle
import secrets
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

if importlib.util.find_spec("optuna") is None:
    raise ImportError("orca.automl needs the extra automl: pip install optuna", name="optuna")

import optuna

from orca._batches.feeds.holdout import Split
from orca._driver.driver import LOADER_KEYS, Driver
from orca._driver.estimator import Estimator, PyTorchRayEstimator
from orca._driver.sources.sources import CreatorSource, Source
from orca._driver.trial_slots import SearchData, TrialSlot
from orca._runtime import files, randomness, redaction
from orca._runtime.arguments import check_choice, check_count, check_positive, suggest
from orca._runtime.cluster import shipping, spark_jobs
from orca._workers.backends.choice import backend_for
from orca.automl import _choices, _display, _identity
from orca.automl._choices import Goal
from orca.automl._folder import SearchFile
from orca.automl._resumption import Resumption, users_callbacks
from orca.automl._search import Search, SearchPlan
from orca.automl._setup import Setup, driver_of
from orca.automl._space import BATCH_SIZE, Space, holds
from orca.automl._trial_store import TrialStore, example
from orca.automl._unread import UnreadKeys
from orca.data._cache import WorkerCache
from orca.learn.pytorch import callbacks
from orca.learn.pytorch._operator import TrainingOperator
from orca.learn.pytorch.callbacks._base import check_callbacks

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

__all__ = ["AutoEstimator"]
_COLUMNS = ("feature_cols", "label_cols", "weight_col", "group_col")


class AutoEstimator:
    """Searches for hyperparameters by training many configs in parallel.

    Create one with ``from_torch``. The rows are sent to the workers once, and all trials reuse
    them.

    Examples:
        >>> import pandas as pd
        >>> from torch import nn
        >>> from orca.automl import AutoEstimator, hp
        >>> rows = pd.DataFrame({"x": [0.0, 1.0, 2.0], "y": [1.0, 3.0, 5.0]})
        >>> search = AutoEstimator.from_torch(
        ...     model=lambda config: nn.Linear(1, 1),
        ...     optimizer="SGD",
        ...     loss="MSELoss",
        ...     backend="local",
        ...     num_workers=1,
        ...     seed=0,
        ... )
        >>> search.fit(
        ...     rows,
        ...     epochs=3,
        ...     validation_data=rows,
        ...     search_space={"lr": hp.grid_search([0.001, 0.1])},
        ...     feature_cols="x",
        ...     label_cols="y",
        ... )
        >>> search.get_best_config()
        {'lr': 0.1}
    """

    def __init__(
        self, keywords: dict[str, Any], folder: str | None, name: str, cpus: int, workers: int
    ) -> None:
        """Called by ``from_torch``."""
        self._keywords = keywords
        self._folder = folder
        self._name = name
        self._cpus = cpus
        self._workers = workers
        self._store: TrialStore | None = None
        # Builds an estimator for a config of the last search.
        self._make: Callable[..., PyTorchRayEstimator] = functools.partial(self._estimator, {})
        self._best: PyTorchRayEstimator | None = None

    @classmethod
    def from_torch(
        cls,
        *,
        model_creator: Any = None,
        model: Any = None,
        optimizer: Any = None,
        loss: Any = None,
        logs_dir: files.Location | None = None,
        name: str | None = None,
        resources_per_trial: Mapping[str, float] | None = None,
        workers_per_trial: int = 1,
        **estimator_keywords: Any,
    ) -> Self:
        """Create a search for a PyTorch model. No worker starts until ``fit``.

        Args:
            model_creator: BigDL's name for ``model``. Pass exactly one of the two.
            model: A creator ``f(config)`` that returns the module, or a module.
            optimizer: As in ``Estimator.from_torch``, or the name of a torch optimizer, such as
                ``"Adam"``. A named optimizer takes its learning rate from ``config["lr"]``.
            loss: As in ``Estimator.from_torch``, or a torch loss's name, such as ``"MSELoss"``.
            logs_dir: A folder or URL that keeps the finished trials, for ``resume``.
            name: The name of the study, and of its folder in ``logs_dir``.
            resources_per_trial: ``{"cpu": n}`` gives each trial ``n`` cores.
            workers_per_trial: How many workers train each trial together.
            **estimator_keywords: Other arguments of ``Estimator.from_torch``. ``num_workers``
                counts the workers of all trials together, and defaults to as many as fit.

        Returns:
            The search, ready for ``fit``.
        """
        if (model is None) == (model_creator is None):
            raise TypeError("Give exactly one of model and model_creator.")
        check_count("workers_per_trial", workers_per_trial)
        for key in ("model_dir", "min_workers"):
            if estimator_keywords.get(key):
                raise ValueError(f"A search takes no {key}. See logs_dir and workers_per_trial.")
        if estimator_keywords.get("sharding"):
            raise ValueError("A search takes no sharding, as each trial holds its whole model.")
        resources = dict(resources_per_trial or {})
        for key in resources:
            check_choice("A key of resources_per_trial", key, ("cpu", "gpu"))
        check_count(
            'resources_per_trial["cpu"]', resources.get("cpu"), workers_per_trial, optional=True
        )
        check_choice(
            'resources_per_trial["gpu"]', resources.get("gpu"), (None, 0, workers_per_trial)
        )
        keywords: dict[str, Any] = {}
        if "gpu" in resources:
            keywords["device"] = "cuda" if resources["gpu"] else "cpu"
        keywords |= {**estimator_keywords, **_choices.with_classes(optimizer, loss)}
        keywords["model"] = model_creator if model is None else model
        Estimator.from_torch(**keywords)  # Only to validate the arguments.
        if holds(keywords.get("config")):
            raise TypeError("config holds one of hp's, which is drawn only in search_space.")
        name = name or "search"
        folder = None
        if logs_dir:
            _check_name(name)
            folder = files.join(files.normalise(logs_dir), name)
        cpus = int(resources.get("cpu", workers_per_trial)) // workers_per_trial
        return cls(keywords, folder, name, cpus, workers_per_trial)

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        validation_data: Any = None,
        metric: Any = None,
        metric_mode: str | None = None,
        metric_threshold: float | None = None,
        n_sampling: int = 1,
        search_space: Mapping[str, Any] | None = None,
        search_alg: Any = None,
        search_alg_params: Mapping[str, Any] | None = None,
        scheduler: Any = None,
        scheduler_params: Mapping[str, Any] | None = None,
        feature_cols: Any = None,
        label_cols: Any = None,
        *,
        time_limit: float | None = None,
        resume: bool = False,
        **fit_keywords: Any,
    ) -> None:
        """Run the search. Each trial is scored by its best epoch.

        Read the results with ``get_best_config``, ``get_best_estimator`` and ``get_trials``.

        Args:
            data: Any data that an estimator's ``fit`` accepts, or a pair of arrays ``(x, y)``.
            epochs: The most epochs that a trial trains for.
            validation_data: The data that scores the trials, or what to hold out of ``data`` for
                that: a fraction, or the latest rows as ``orca.data.Latest``. It is required.
            metric: The score to optimise: a name such as ``"auc"``, a metric, or a function
                ``f(y_true, y_pred)``. The default is ``"val_loss"``.
            metric_mode: ``"min"`` or ``"max"``. None infers it from the metric.
            metric_threshold: End the search once a trial reaches this score.
            n_sampling: The number of trials, for each combination of ``hp.grid_search`` values.
            search_space: A dict of fixed values and ``hp`` domains. A trial's values go into its
                ``config``, except ``batch_size``, which goes to its ``fit``.
            search_alg: ``"tpe"``, which is the default, ``"random"`` or an Optuna sampler.
            search_alg_params: Keyword arguments for that sampler.
            scheduler: The pruner that ends poor trials early: ``"asha"``, ``"hyperband"``,
                ``"median"`` or an Optuna pruner. By default no trial is pruned.
            scheduler_params: Keyword arguments for that pruner.
            feature_cols: The input columns, as in an estimator's ``fit``.
            label_cols: The label columns, as in an estimator's ``fit``.
            time_limit: After this many seconds no new trial starts, and running trials stop at
                the end of their epoch.
            resume: Continue the newest search in ``logs_dir`` that had the same arguments, data
                and model. If there is none, begin a new one.
            **fit_keywords: Other arguments of an estimator's ``fit``, such as ``callbacks``.
        """
        check_count("epochs", epochs)
        check_count("n_sampling", n_sampling)
        check_positive("time_limit", time_limit, optional=True)
        if not isinstance(metric_threshold, numbers.Real | None):
            raise TypeError(f"metric_threshold must be a number, not {metric_threshold!r}.")
        if validation_data is None:
            raise ValueError("A search needs validation_data: data, or a share such as 0.2.")
        if resume and self._folder is None:
            raise ValueError("resume=True needs logs_dir.")
        space = Space(search_space)
        fit = _for_fit(fit_keywords, search_space)
        fit |= {"epochs": epochs, "feature_cols": feature_cols, "label_cols": label_cols}
        own_code = "training_operator_cls" in self._keywords or bool(fit["callbacks"])
        metrics = self._keywords.get("metrics")
        loss = self._keywords.get("loss")
        goal = Goal.of(metric, metric_mode, metrics, loss, own_code)
        pruner = _choices.pruner_for(scheduler, scheduler_params, epochs)
        _choices.check_rate(space, self._keywords["optimizer"])
        seed = self._keywords.get("seed")
        if seed is None:
            seed = secrets.randbits(31)
        stream = randomness.derive(seed, 0) % 2**32
        sampler = _choices.sampler_for(search_alg, search_alg_params, stream)
        if self._folder is not None:
            files.require_writable(self._folder)
        first_config = example(space)
        template = self._estimator({"metrics": goal.metrics}, first_config)
        state = driver_of(template).state
        config = dict(self._keywords.get("config") or {})
        with contextlib.ExitStack() as stack:
            columns = [fit.get(key) for key in _COLUMNS]
            given = template._sources(_as_data(data), _as_data(validation_data), *columns)  # noqa: SLF001
            sources = [_cached(each, stack) for each in given]
            job = _identity.SearchJob(
                recipe=dataclasses.replace(state.recipe, config=config),
                settings=state.settings,
                selection=sources[0].selection,
                space=space,
                goal=goal,
                keywords=self._keywords,
                fit=fit,
                total=n_sampling * space.points,
            )

            def set_up(seed: int, has_old_split: bool) -> Setup:
                setup = self._set_up(job, sources, first_config, seed, has_old_split)
                stack.callback(setup.close)
                return setup

            setup = set_up(int(seed), has_old_split=False)
            stack.enter_context(spark_jobs.sparing_other_jobs())
            saved = None
            if resume and self._folder is not None:
                resumption = Resumption(job, setup, set_up)
                saved = resumption.find(self._folder)
                setup = resumption.setup
            store = TrialStore(self._name, sampler, pruner, space, goal, job.total, setup.seed)
            if self._folder is not None:
                heading = functools.partial(_heading, job.arguments(), setup)
                store.keep_in(SearchFile(self._folder, saved), heading)
            if saved is not None:
                store.resume(saved)
            self._store = store
            self._make = setup.estimator
            self._best = None
            plan = SearchPlan(config, fit, _unread_keys(job, sources), metric_threshold, time_limit)
            Search(plan, store, setup, _display.Progress(store, state.settings.use_tqdm)).run()

    def _set_up(
        self,
        job: _identity.SearchJob,
        sources: list[Any],
        config: dict[str, Any],
        seed: int,
        has_old_split: bool,
    ) -> Setup:
        """Prepare the data and the trial slots for a seed. ``config`` can be any trial's."""
        make = functools.partial(self._estimator, {"seed": seed, "metrics": job.goal.metrics})
        driver = driver_of(make(config))
        if has_old_split:
            driver.state.use_split(Split(seed, "exact"))
        data, validation = sources
        search_data = SearchData(driver.state, data, validation, self._folder is not None)
        trial_slots = self._trial_slots(driver, search_data, data, job.total)
        return Setup(seed, has_old_split, make, search_data, trial_slots)

    def _estimator(
        self, fixed: dict[str, Any], config: dict[str, Any], apart: bool = False
    ) -> PyTorchRayEstimator:
        keywords = {**self._keywords, **fixed, "num_workers": self._workers}
        own = {key: each for key, each in config.items() if key != BATCH_SIZE}
        keywords["config"] = {**(keywords.get("config") or {}), **own}
        if apart:  # Copy, so that loading weights cannot change a module that a creator refers to.
            keywords = pickle.loads(shipping.dumps(keywords))
        return Estimator.from_torch(**{**keywords, "workers_per_node": 1})

    def _trial_slots(
        self, driver: Driver, search_data: SearchData, data: Source, trials: int
    ) -> list[TrialSlot]:
        """Return one slot for each trial that can run at once, but no more than ``trials``."""
        counts = {
            key: self._keywords[key]
            for key in ("num_workers", "workers_per_node")
            if self._keywords.get(key) not in (None, "auto")
        }
        asked = dataclasses.replace(
            driver.state.settings,
            num_workers=counts.get("num_workers"),
            workers_per_node=counts.get("workers_per_node", 1),
        )
        backend = backend_for(driver.state.recipe, asked)
        backend.require_sendable(vars(driver.state.recipe))
        room = backend.capacity(self._cpus)
        if backend.kind == "spark" and data.session is not None and not room.gpu:
            room = room._replace(workers=room.workers - backend.cache_workers(data.session))
        workers = backend.count() if counts else max(room.workers, self._workers)
        if workers < self._workers:
            raise ValueError(
                f"workers_per_trial is {self._workers}, but there are {workers} in all."
            )
        gpu = room.gpu and (workers <= room.workers or backend.kind != "local")
        settings = dataclasses.replace(
            driver.state.settings, threads=self._cpus, cpus_per_worker=self._cpus
        )
        if not gpu and asked.device == "auto":
            settings = dataclasses.replace(settings, device="cpu")
        slots = []
        for index in range(min(workers // self._workers, trials)):
            slot_settings = dataclasses.replace(settings, first_gpu=index * self._workers)
            slots.append(TrialSlot(search_data, slot_settings))
        return slots

    def _searched(self) -> TrialStore:
        if self._store is None:
            raise ValueError("There has been no search yet. Call fit.")
        return self._store

    @property
    def study(self) -> optuna.Study:
        """Optuna's study of the last search."""
        return self._searched().study

    def get_best_config(self) -> dict[str, Any]:
        """Return the best trial's value for every key of the space."""
        best = self._searched().best
        if best is None:
            raise ValueError("No trial has finished. get_trials() shows what became of each.")
        return dict(best.config)

    def get_best_estimator(self) -> PyTorchRayEstimator:
        """Return an estimator with the best trial's config, and the weights of its best epoch."""
        config = self.get_best_config()
        if self._best is None:
            estimator = self._make(config, apart=True)
            checkpoint = copy.deepcopy(self._searched().checkpoint or {})
            driver_of(estimator).load(checkpoint, "The best trial")
            self._best = estimator
        return self._best

    def get_best_model(self) -> Any:
        """Return a copy of the best trial's module from its best epoch, in evaluation mode."""
        model = self.get_best_estimator().get_model()
        for module in model if isinstance(model, list | tuple) else [model]:
            module.eval()
        return model

    def get_trials(self) -> "pandas.DataFrame":
        """Return a pandas frame of each trial's state, score, epochs, seconds, error and config."""
        import pandas

        trials = self._searched().trials
        own = ["state", "score", "epochs", "seconds", "error"]
        rows = []
        for trial in trials:
            values = (trial.state, trial.score, len(trial.curve), trial.seconds, trial.error)
            row = dict(zip(own, values, strict=True))
            whole = {**(self._keywords.get("config") or {}), **trial.config}
            for key, value in redaction.Secrets(whole).shown(trial.config).items():
                row[f"config.{key}" if key in own else key] = value
            rows.append(row)
        return pandas.DataFrame(rows, pandas.Index([t.number for t in trials], name="trial"))

    def plot(self) -> "Figure":
        """Return a figure of the trials' curves and scores, and of each key's importance."""
        return _display.plot(self._searched())


def _check_name(name: str) -> None:
    """Raise unless a search's folder lies inside ``logs_dir``."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}.")
    steps = name.replace("\\", "/").split("/")
    if ".." in steps or not steps[0] or "::" in name or "://" in name:
        raise ValueError(
            f"name={name!r} is a folder inside logs_dir, so it cannot be an absolute path or a "
            "URL, or hold '..' or '::'. Choose a plain name, and give the place as logs_dir."
        )


def _heading(arguments: dict[str, str], setup: Setup) -> dict[str, Any]:
    """Return what identifies a search in its file. The rows are known only after a trial."""
    rows = _identity.of_rows(setup.search_data)
    return {"job": arguments, "rows": rows, "has_old_split": setup.has_old_split}


def _unread_keys(job: _identity.SearchJob, sources: list[Source | float]) -> UnreadKeys:
    """Return the check that each searched key is read by some code that gets the config."""
    recipe = job.recipe
    creators = [each.data for each in sources if isinstance(each, CreatorSource)]
    hooks = users_callbacks(job.fit["callbacks"])
    has_operator = recipe.operator is not TrainingOperator
    reads_later = bool(creators or hooks) or has_operator or recipe.schedules_by_steps
    own = [BATCH_SIZE]
    if isinstance(sources[0], Source) and sources[0].is_shards:
        own += [*LOADER_KEYS, "shuffle"]
    parts = [recipe.model, recipe.optimizer, recipe.loss, recipe.scheduler, recipe.operator]
    code = [*parts, *creators, *hooks, recipe.config, job.fit.get("info")]
    return UnreadKeys(job.space, own, code, reads_later)


def _for_fit(keywords: dict[str, Any], space: Mapping[str, Any] | None) -> dict[str, Any]:
    taken = set(inspect.signature(PyTorchRayEstimator.fit).parameters) - {"self", "data"}
    for key in keywords:
        if key not in taken:
            raise TypeError(f"fit takes no {key!r}. {suggest(key, taken)}")
    if BATCH_SIZE in keywords and BATCH_SIZE in (space or {}):
        raise ValueError("batch_size is in search_space, so do not pass it to fit too.")
    check_count(BATCH_SIZE, keywords.get(BATCH_SIZE), optional=True)
    listed = check_callbacks(keywords.get("callbacks"))
    if any(isinstance(each, callbacks.ModelCheckpoint) for each in listed):
        raise ValueError(
            "Trials would overwrite each other's ModelCheckpoint. logs_dir keeps the best."
        )
    return {**keywords, "callbacks": listed}


def _as_data(data: Any) -> Any:
    """Turn BigDL's pair of arrays ``(x, y)`` into a dict. Return other data unchanged."""
    pair = isinstance(data, tuple | list) and len(data) == 2
    return {"x": data[0], "y": data[1]} if pair else data


def _cached(source: Any, stack: contextlib.ExitStack) -> Any:
    """Cache a Spark source, so that Spark computes it once however many workers need it."""
    if getattr(source, "session", None) is None or isinstance(source.data, WorkerCache):
        return source
    from orca._driver.sources.spark.cached import CachedSource

    selection = source.selection
    named = selection.features is not None and not selection.inherited
    cache = WorkerCache(source.data, selection.names if named else None)
    return CachedSource(stack.enter_context(cache), source)
