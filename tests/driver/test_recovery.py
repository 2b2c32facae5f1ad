"""Lost workers, silent workers, and interrupts."""

import gc
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch

from orca._driver import driver
from orca._workers.backends.ray import pool as ray_actors
from orca.errors import ClusterError, WorkerError
from orca.learn.pytorch import TrainingOperator
from orca.learn.pytorch.callbacks import Callback
from tests.support import (
    COLUMNS,
    ROOT,
    adam,
    as_spark,
    assert_same_weights,
    estimator,
    is_gone,
    mlp,
    noisy_mlp,
    on_ray,
    on_workers,
    predictions,
    regression,
    run,
    wait_until,
)

DATA = regression(240)


def once(marker, what=signal.SIGKILL):
    """Signal this process, unless that has been done before."""
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), what)


class Fragile(TrainingOperator):
    """Its last rank dies at each of the config's moments, once."""

    def strike(self, moment):
        if moment in self.config["moments"] and self.world_rank == self.world_size - 1 > 0:
            time.sleep(0.3)  # For the last snapshot to reach the driver.
            once(self.config["folder"] / moment, self.config.get("signal", signal.SIGKILL))

    def train_batch(self, batch, batch_info):
        self.strike(f"step {self.global_step}")
        return super().train_batch(batch, batch_info)

    def validate_batch(self, batch, batch_info):
        self.strike(f"validation {self.global_step}")
        return super().validate_batch(batch, batch_info)

    def predict_batch(self, batch):
        self.strike("predict")
        return super().predict_batch(batch)

    def state_dict(self):
        self.strike(f"save {self.global_step}")
        return {}


def fragile(workers, folder, *moments, stop=False, **options):
    config = {"folder": folder, "moments": moments, **({"signal": signal.SIGSTOP} if stop else {})}
    parts = {"model": noisy_mlp, "optimizer": adam, "training_operator_cls": Fragile}
    return estimator(workers, **parts, config=config, **options)


def warm_up(count, backend):
    """Start processes for the next estimator. Loading torch's libraries is a silence too."""
    with estimator(count, backend=backend) as est:
        pids_of(est)


def pids_of(est):
    return on_workers(est, lambda _: os.getpid())


@pytest.mark.parametrize(
    ("count", "moments"),
    [
        (2, ["step 17", "validation 20", "save 30"]),
        pytest.param(3, ["step 14"], marks=pytest.mark.long),
    ],
)
def test_killed_workers_change_neither_weights_nor_history(
    spark, tmp_path, monkeypatch, count, moments, backend
):
    monkeypatch.setattr(driver, "SNAPSHOT_SECONDS", 0)
    df = as_spark(spark, DATA, [100, 140])
    arguments = {"epochs": 3, "batch_size": 24 // count, "validation_data": df, **COLUMNS}
    calm = fragile(count, tmp_path, backend=backend)
    expected = calm.fit(df, **arguments)
    struck = fragile(count, tmp_path, *moments, backend=backend)
    assert struck.fit(df, **arguments) == expected
    assert sorted(os.listdir(tmp_path)) == sorted(moments)
    assert_same_weights(struck.get_model(), calm.get_model(), tolerance=0)


@pytest.mark.long
def test_a_worker_lost_while_data_moves_while_idle_and_in_predict(spark, tmp_path, backend):
    df = as_spark(spark, DATA, [100, 140])
    calm, est = (fragile(2, tmp_path, *each, backend=backend) for each in ([], ["predict"]))
    expected = calm.fit(df, **COLUMNS), calm.evaluate(df), predictions(calm.predict(df))
    calm.shutdown()
    victim = pids_of(est)[0]

    def kill(batches):
        if not (tmp_path / "moving").exists():
            (tmp_path / "moving").touch()
            os.kill(victim, signal.SIGKILL)
        return batches

    assert est.fit(df.mapInArrow(kill, df.schema), **COLUMNS) == expected[0]
    os.kill(pids_of(est)[1], signal.SIGKILL)
    assert_same_weights(est.get_model(), calm.get_model(), tolerance=0)
    assert est.save(tmp_path / "m").exists()
    assert est.evaluate(df) == expected[1]
    np.testing.assert_array_equal(predictions(est.predict(df)), expected[2])
    assert (tmp_path / "moving").exists() and (tmp_path / "predict").exists()


@pytest.mark.variants
def test_a_worker_lost_while_it_builds_or_is_idle_is_replaced(backend, tmp_path):
    def model(config):
        if torch.distributed.get_rank() == 1:
            once(tmp_path / "building")
        return mlp()

    with estimator(2, model=model, backend=backend) as est:
        assert est.fit(DATA)[0]["num_samples"] == 240 and (tmp_path / "building").exists()
        expected = est.evaluate(DATA)
        os.kill(pids_of(est)[0], signal.SIGKILL)
        assert est.evaluate(DATA) == expected


@pytest.mark.variants
def test_a_silent_worker_is_an_error_once_the_retries_are_spent(backend, tmp_path):
    warm_up(2, backend)
    est = fragile(2, tmp_path, "step 6", stop=True, backend=backend, timeout=3, max_retries=0)
    pids = pids_of(est)
    with pytest.raises(WorkerError, match="rank 1 has been silent for 3 s") as caught:
        est.fit(DATA, epochs=2)
    assert caught.value.rank == 1 and est.get_state_dict()["epoch"] == 1
    wait_until(lambda: all(map(is_gone, pids)))


@pytest.mark.long
def test_a_slow_creator_and_a_slow_step_are_no_failure(backend):
    def creator(config):
        slow = torch.distributed.get_rank() == 1
        time.sleep(5 * slow)
        return (time.sleep(5 * slow) or (torch.zeros(2, 4), torch.zeros(2)) for _ in range(1))

    warm_up(2, backend)
    assert (
        estimator(2, backend=backend, timeout=2, max_retries=0).fit(creator)[0]["num_samples"] == 4
    )


def test_an_exception_on_one_rank_is_the_cause_and_is_not_retried(backend, tmp_path):
    class Fails(Callback):
        def after_train_iter(self, runner):
            if (runner.rank, runner.global_step) == (1, 6):
                with open(tmp_path / "tries", "a") as file:
                    file.write("x")
                raise ZeroDivisionError("on rank 1 only")

    est = estimator(2, backend=backend)
    with pytest.raises(
        WorkerError, match=r"(?s)rank 1.*in after_train_iter.*on rank 1 only"
    ) as caught:
        est.fit(DATA, epochs=3, callbacks=[Fails()])
    assert caught.value.rank == 1 and isinstance(caught.value.__cause__, ZeroDivisionError)
    assert (tmp_path / "tries").read_text() == "x"
    assert est.fit(DATA)[0]["epoch"] == 2


@pytest.mark.variants
def test_an_epoch_is_kept_when_another_rank_fails_right_after_it(backend, monkeypatch):
    class Fails(Callback):
        def after_train_iter(self, runner):
            if (runner.rank, runner.global_step) == (1, 5):
                raise ZeroDivisionError

    # The driver is so slow over rank 0's first event that the failure has come by then.
    monkeypatch.setattr(driver.Display, "__call__", lambda self, event: time.sleep(0.5))
    est = estimator(2, backend=backend)
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        est.fit(DATA, epochs=2, callbacks=[Fails()])
    assert est.get_state_dict()["epoch"] == 1


def interrupt_when(condition):
    def watch():
        wait_until(condition)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


def test_an_interrupt_stops_the_workers_and_keeps_the_last_snapshot(workers, backend, tmp_path):
    class Stalls(Callback):
        def before_train_epoch(self, runner):
            if runner.epochs == 2:
                (tmp_path / "stalled").touch()
                time.sleep(600)

    est, expected = (estimator(workers, backend=backend) for _ in range(2))
    expected.fit(DATA, epochs=2)
    expected.shutdown()
    pids = set(pids_of(est)) - {os.getpid()}
    state = est._driver.state
    interrupt_when(lambda: (tmp_path / "stalled").exists() and state.snapshot.epoch == 2)
    with pytest.raises(KeyboardInterrupt):
        est.fit(DATA, epochs=9, callbacks=[Stalls()])
    wait_until(lambda: all(map(is_gone, pids)))
    assert_same_weights(est.get_model(), expected.get_model(), tolerance=0)
    assert est.fit(DATA)[0]["epoch"] == 3


def test_an_interrupt_cancels_orcas_spark_job_and_no_other(spark, backend, tmp_path, request):
    def waits_for(name):
        # On Spark 3.5 a cancelled task may keep its slot until this function returns.
        request.addfinalizer((tmp_path / name).touch)

        def stall(batches):
            (tmp_path / f"{name} started").touch()
            while not (tmp_path / name).exists():
                time.sleep(0.05)
            return batches

        return df.mapInArrow(stall, df.schema)

    df, counts = as_spark(spark, DATA, [240]), []
    other = threading.Thread(target=lambda: counts.append(len(waits_for("other").collect())))
    other.start()
    wait_until((tmp_path / "other started").exists)
    interrupt_when((tmp_path / "never started").exists)
    with pytest.raises(KeyboardInterrupt):
        estimator(2, backend=backend).fit(waits_for("never"), **COLUMNS)
    (tmp_path / "other").touch()
    other.join()
    assert counts == [240]
    wait_until(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds())


def test_more_workers_or_gpus_than_the_cluster_has(ray_cluster):
    with pytest.raises(ClusterError, match=r"5 workers need 5 CPUs.*has 4"):
        on_ray(5).fit(DATA)
    if not torch.cuda.is_available():
        with pytest.raises(ClusterError, match=r"2 workers need 2 GPUs.*has 0"):
            on_ray(2, device="cuda").fit(DATA)


@pytest.mark.long
def test_resources_that_another_job_holds_are_waited_for_until_the_timeout(ray_cluster):
    import ray

    on_ray(4).evaluate(DATA)  # Takes all CPUs from idle estimators, and gives them back.
    held = ray.util.placement_group([{"CPU": 3}])
    assert held.wait(30)
    with pytest.raises(ClusterError, match=r"After 1 s.*2 CPUs \(1 free\)"):
        on_ray(2, timeout=1).fit(DATA)
    ray.util.remove_placement_group(held)


def test_workers_are_released_and_idle_ones_make_way(ray_cluster):
    import ray

    def free():
        return ray.available_resources().get("CPU", 0)

    def model(config):
        torch.distributed.get_rank()  # Works on the driver too.
        return mlp()

    first, second = on_ray(4, model=model), on_ray(4)
    for est in (first, second, first):
        history = est.fit(DATA)
    assert history[0]["epoch"] == 2 and first.get_model()
    wait_until(lambda: free() == 0)
    del first, est
    gc.collect()
    wait_until(lambda: free() == 4)
    with second:
        second.evaluate(DATA)
    wait_until(lambda: free() == 4)
    pids = pids_of(second)
    second.shutdown(force=True)
    wait_until(lambda: all(map(is_gone, pids)))


@pytest.mark.long
def test_a_released_process_ends_after_a_while(ray_cluster, monkeypatch):
    monkeypatch.setattr(ray_actors, "_WARM_SECONDS", 0.1)
    with on_ray() as est:
        (pid,) = pids_of(est)
    wait_until(lambda: is_gone(pid))


@pytest.mark.cluster
@pytest.mark.long
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("where", ["ray", "local"])
def test_random_kills_of_workers_and_the_driver(count, where):
    command = [
        sys.executable,
        ROOT / "scripts" / "chaos.py",
        "--workers",
        count,
        "--backend",
        where,
    ]
    assert "all equal" in run([*command, "--kills", 3, "--driver-every", 2, "--seed", 1]).stdout
