"""A standalone Spark cluster, and a Ray cluster of two hosts, each in its own namespaces."""

import shutil
import sys
import zipfile

import pyspark
import pytest

from tests.deployment.programs import DIGITS, MODULE
from tests.support import ROOT, run, run_program

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

SPARK = {
    "SPARK_HOME": pyspark.__path__[0],
    "SPARK_SCALA_VERSION": "2.12" if pyspark.__version__ < "4" else "2.13",
    "SPARK_LOCAL_HOSTNAME": "localhost",
}

NOTHING_IS_LEFT = ROOT / "tests/deployment/jobs/nothing_is_left.py"

STANDALONE = """
spark-class org.apache.spark.deploy.master.Master --host 127.0.0.1 >master.log 2>&1 &
# The executors have their own HOME, so no token can reach them through a file.
mkdir executor-home
HOME=$PWD/executor-home spark-class org.apache.spark.deploy.worker.Worker --cores 4 --memory 4g \\
    --work-dir "$PWD/work" spark://127.0.0.1:7077 >worker.log 2>&1 &
until grep -q 'Successfully registered' worker.log; do sleep 0.5; done
spark-submit --master spark://127.0.0.1:7077 --total-executor-cores 4 --executor-cores 2 \\
    --executor-memory 1gb --py-files code.zip --conf spark.pyspark.python="$EXECUTORS/python" \\
    --conf spark.pyspark.driver.python="$DRIVER" --conf spark.log.level=WARN job/program.py
"$DRIVER" -c "$AFTERWARDS"
"""

SUBMITTED = """
import psutil
from orca._runtime.cluster import ray_on_spark

context = init_orca_context("local", cores=7, conf={"spark.executor.cores": 1})
assert context.master == "spark://127.0.0.1:7077"
assert context.getConf().get("spark.executor.cores") == "2"
spark = OrcaContext.get_spark_session()
est = digits_job(spark)
ray = OrcaContext.get_ray_context()
assert (ray.num_ray_nodes, ray.ray_node_cpu_cores) == (2, 1)
token = ray_token()
assert token not in str([context.getConf().getAll(), context.environment])
assert not any(token in " ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
greedy = [{"Resources": {"NODE_ID_AS_RESOURCE": 1, "CPU": 2}}] * 2  # As setup_ray_cluster's are.
with pytest.raises(ClusterError, match="Ray holds 4 of the executors' 4 cores"):
    ray_on_spark.require_free_slot(spark, greedy)
print("finished", token)
"""


def test_a_submitted_job_with_ray_on_two_executors_ends_by_itself(tmp_path, isolated, without_orca):
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.writestr("networks.py", MODULE)
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "program.py").write_text(DIGITS + SUBMITTED)
    pythons = {"DRIVER": sys.executable, "EXECUTORS": str(without_orca), "PYTHONPATH": ""}
    command = [*isolated, "bash", "-ec", STANDALONE]
    done = run(command, tmp_path, 500, AFTERWARDS=NOTHING_IS_LEFT.read_text(), **SPARK, **pythons)
    output, _, token = done.stdout.rpartition("finished ")
    assert "Started Ray on 2 executors" in output
    logs = [path.read_text() for path in tmp_path.glob("work/*/*/std*")]
    assert logs and not any(token.split()[0] in text for text in [output, done.stderr, *logs])


WITH_A_THREAD = ROOT / "tests/deployment/jobs/with_a_thread.py"


@pytest.mark.parametrize(
    ("end", "status"), [("1 / 0", 1), pytest.param("sys.exit(3)", 3, marks=pytest.mark.long)]
)
def test_ray_on_spark_lasts_as_long_as_the_users_threads(tmp_path, isolated, end, status):
    script = 'timeout 240 "$@"; echo "status $?"; "$1" -c "$AFTERWARDS"'
    prefix = [*isolated, "bash", "-c", script, "bash"]
    variables = {
        "AFTERWARDS": NOTHING_IS_LEFT.read_text(),
        "PYSPARK_PYTHON": sys.executable,
        **SPARK,
    }
    done = run_program(tmp_path, WITH_A_THREAD.read_text(), end, prefix=prefix, **variables)
    assert "Started Ray on 1 executors" in done.stderr
    assert "trained on 9\n" in done.stdout and f"status {status}\n" in done.stdout, done.stderr


TWO_HOSTS = """
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$RANDOM$RANDOM$RANDOM
unset RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER
node() {  # With a HOME, a /dev/shm and a /tmp/ray of its own.
    mkdir -p "$1" /tmp/ray && echo '{}' >"$1/ray_bootstrap_config.yaml"
    mount -t tmpfs none /dev/shm && mount -t tmpfs none /tmp/ray
    env -u PYTHONPATH HOME="$PWD/$1" "$NODES/ray" start --num-cpus 2 --node-ip-address "$1" \\
        --object-store-memory 100000000 "${@:2}"
}
export -f node
unshare --net --mount sleep infinity &
other=$!
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.1; done
ip link add near type veth peer name far netns $other
ip address add 10.77.0.1/24 dev near && ip link set near up
there() { nsenter --target $other --net --mount --wd="$PWD" bash -ec "$1"; }
there 'ip link set lo up && ip address add 10.77.0.2/24 dev far && ip link set far up'
node 10.77.0.1 --head --port 6379 --include-dashboard false
there 'node 10.77.0.2 --address 10.77.0.1:6379'
"$@"
"""

ON_TWO_HOSTS = ROOT / "tests/deployment/jobs/on_two_hosts.py"


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("nsenter"), reason="needs nsenter")
def test_two_ray_nodes_equal_one_process_and_a_cut_link_ends(tmp_path, isolated, without_orca):
    prefix = [*isolated, "bash", "-ec", TWO_HOSTS, "bash"]
    done = run_program(tmp_path, ON_TWO_HOSTS.read_text(), prefix=prefix, NODES=str(without_orca))
    assert "Using the Ray cluster at 10.77.0.1:6379" in done.stderr
