"""``check_cluster``, which inspects the driver, the executors and the workers."""

import contextlib
import copy
import json
import logging
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from orca._driver.estimator import Estimator
from orca._runtime.cluster import executors, inventory, spark_jobs, spark_session
from orca._runtime.cluster.runtime import RUNTIME
from orca._runtime.log import logger
from orca.errors import OrcaError

_ROWS = 512
_STEPS = 20
_RATE = 0.1
_TOLERANCE = 1e-4
_SHOWN = ("python", "torch", "ray", "pyspark", "pyarrow", "numpy", "pandas")


def check_cluster(**keywords: Any) -> dict[str, Any]:
    """Check that the cluster can train, and print a report.

    It lists the hardware and the package versions of the driver, the executors and the workers. It
    then trains a small model, and compares the weights with those of plain PyTorch.

    Args:
        **keywords: The keywords of ``Estimator.from_torch`` that say where workers run, such as
            ``backend``, ``num_workers`` and ``timeout``.

    Returns:
        The report as a dict. ``"problems"`` lists each problem with its remedy, and ``"ok"`` is
            True if there are none. It contains no authentication token.

    Examples:
        >>> import orca
        >>> spark = orca.OrcaContext.get_spark_session()
        >>> report = orca.check_cluster(backend="local")
        Driver on ...
        All is well.
        >>> report["ok"]
        True
    """
    report: dict[str, Any] = {"driver": inventory.of_this_process(), "spark": None}
    report |= {"executors": [], "workers": [], "reach": [], "fit": None, "problems": []}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
    estimator = Estimator.from_torch(
        model=model,
        optimizer=lambda model, config: torch.optim.SGD(model.parameters(), _RATE),
        loss=nn.MSELoss(),
        **{"timeout": 120, "max_retries": 0, "use_tqdm": False, **keywords},
    )
    with warnings.catch_warnings(record=True) as said, estimator:
        warnings.simplefilter("always", UserWarning)
        with _noting(report, "Spark"):
            _look_at_spark(report, keywords.get("timeout", 120))
        with _noting(report, "Starting the workers"):
            _look_at_workers(report, estimator)
        if report["workers"] and report["executors"]:
            with _noting(report, "Training"):
                _try_a_fit(report, estimator, model)
    report["warnings"] = sorted({str(w.message) for w in said if w.category is UserWarning})
    report["warnings"] += _differences(report)
    report["ok"] = not report["problems"]
    print("\n".join(_lines(report)))
    return report


@contextlib.contextmanager
def _noting(report: dict[str, Any], step: str) -> Iterator[None]:
    """Record an exception as a problem in the report, instead of raising it."""
    try:
        yield
    except Exception as error:
        text = str(error).strip()
        if not isinstance(error, OrcaError):
            text = f"{type(error).__name__}: {text[:500]} See the logs of Spark and the workers."
        report["problems"].append(f"{step}: {text}")


def _look_at_spark(report: dict[str, Any], timeout: float) -> None:
    session = RUNTIME.session()
    connect = spark_session.is_connect(session)
    master = "Spark Connect" if connect else session.sparkContext.master
    report["spark"] = {"version": session.version, "master": master}
    tasks = 1 if connect else max(sum(executors.await_expected(session, timeout)), 1)
    found = spark_jobs.map_batches(
        session.range(0, tasks, 1, tasks), inventory.in_task, "facts string"
    )
    facts = (json.loads(row.facts) for row in spark_jobs.within(session, found.collect, timeout))
    report["executors"] = list({each["host"]: each for each in facts}.values())


def _look_at_workers(report: dict[str, Any], estimator: Any) -> None:
    driver = estimator._driver  # noqa: SLF001
    report["workers"] = driver.apply(inventory.of_a_worker, keep=False)
    report["reach"].append("the driver and every worker")
    if len({each["host"] for each in report["workers"]}) > 1:
        report["reach"].append("the workers' hosts, each with every other")


def _try_a_fit(report: dict[str, Any], estimator: Any, model: nn.Module) -> None:
    columns = "float(sin(id)) a", "float(cos(id)) b", "float(sin(2 * id)) y"
    df = RUNTIME.session().range(0, _ROWS, 1, 4).selectExpr(*columns)
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(max(logger.level, logging.WARNING))  # Or each step would be a line.
        estimator.fit(df, _STEPS, _ROWS, feature_cols=[["a", "b"]], label_cols="y")
    report["reach"].append("Spark's tasks and every worker")
    ids = torch.arange(_ROWS, dtype=torch.float64)
    plain = copy.deepcopy(model)
    x = torch.stack([ids.sin(), ids.cos()], 1).float()
    y = (2 * ids).sin().float()
    optimizer = torch.optim.SGD(plain.parameters(), _RATE)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        nn.functional.mse_loss(plain(x)[:, 0], y).backward()
        optimizer.step()
    pairs = zip(estimator.get_model().parameters(), plain.parameters(), strict=True)
    difference = max(float((ours - theirs).detach().abs().max()) for ours, theirs in pairs)
    report["fit"] = {"seconds": round(time.monotonic() - start, 1), "difference": difference}
    if not difference <= _TOLERANCE:
        report["problems"].append(
            f"Training: the weights differ from those of one process by {difference:.2g}. Give all "
            "machines the same torch, and leave precision at 32."
        )


def _differences(report: dict[str, Any]) -> list[str]:
    """Return a warning for each host whose torch, pyarrow or numpy differs from the driver's."""
    own = report["driver"]
    found = set()
    for other in report["executors"] + report["workers"]:
        for name in ("torch", "pyarrow", "numpy"):
            if spark_session.release(other[name] or "") != spark_session.release(own[name] or ""):
                found.add(
                    f"{other['host']} has {name} {other[name] or 'not at all'}, and the driver has "
                    f"{own[name]}. Install the same version there."
                )
    return sorted(found)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    def machine(facts: dict[str, Any]) -> str:
        versions = ", ".join(f"{name} {facts[name]}" for name in _SHOWN if facts[name])
        size = f"{facts['cores']} cores, {facts['memory'] / 2**30:.1f} GiB, {facts['gpus']} GPUs"
        return f"{facts['host']}: {size}; {versions}"

    yield f"Driver on {machine(report['driver'])}"
    if report["spark"]:
        yield "Spark {version}, {master}".format(**report["spark"])
    yield from (f"Executors on {machine(each)}" for each in report["executors"])
    for each in report["workers"]:
        yield f"Worker {each['rank']} ({each['device']}) on {machine(each)}"
    yield from (f"Connected: {each}" for each in report["reach"])
    if report["fit"]:
        yield "A fit took {seconds} s, and is within {difference:.0e} of one process.".format(
            **report["fit"]
        )
    yield from (f"Warning: {each}" for each in report["warnings"])
    yield from (f"Problem: {each}" for each in report["problems"])
    yield "All is well." if report["ok"] else f"{len(report['problems'])} problem(s)."
