"""Local mode: the life of a context, and what it opens."""

import socket
import sys

import nbclient
import nbformat
import pytest

from tests.deployment.programs import DIGITS, MODULE
from tests.support import ROOT, clean_environment, run, run_program

pytestmark = pytest.mark.cluster

LIFE = """
import glob, ipaddress, psutil
from orca._runtime.cluster.runtime import RUNTIME
from tests.support import is_gone

def family():
    return [p for p in psutil.Process().children(True) if not is_gone(p.pid)]

def one_fit(spark, **options):
    adam = lambda model, config: torch.optim.Adam(model.parameters())
    est = Estimator.from_torch(model=Digits, optimizer=adam, loss=nn.CrossEntropyLoss(), **options)
    df = spark.range(10).selectExpr("array_repeat(id / 10, 64) x", "id")
    assert est.fit(df, feature_cols="x", label_cols="id")[0]["num_samples"] == 10
    return est

job = one_fit
if sys.argv[1] == "restarted, with every call":
    job = digits_job
    init_orca_context(cores=2)
    stop_orca_context()
    assert not family()
context = init_orca_context(cores=2, init_ray_on_spark=True)
assert context is OrcaContext.get_spark_context() and context.master == "local[2]"
ray = OrcaContext.get_ray_context()
assert (ray.num_ray_nodes, ray.ray_node_cpu_cores) == (1, 2)
est = job(OrcaContext.get_spark_session(), workers_per_node=2)
assert est._driver.apply(lambda _: os.environ["HOME"]) == [os.environ["HOME"]] * 2

processes, token = family(), ray_token()
pids = {os.getpid(), *(p.pid for p in processes)}
sockets = [each for each in psutil.net_connections("inet") if each.pid in pids]
assert sum(each.status == "LISTEN" for each in sockets) > 8
for address in [end.ip for each in sockets for end in (each.laddr, each.raddr) if end]:
    assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback, address
commands = [p.info["cmdline"] or [] for p in psutil.process_iter(["cmdline"]) if p.pid in pids]
assert commands and not any(token in " ".join(each) for each in commands)
folder = RUNTIME.ray().folder
assert os.stat(folder).st_mode & 0o077 == 0
logs = [name for name in glob.glob(f"{folder}/**", recursive=True) if os.path.isfile(name)]
assert logs and not any(token.encode() in open(name, "rb").read() for name in logs)
stop_orca_context()
stop_orca_context()
alive = psutil.wait_procs(processes, 10)[1]
assert not [p for p in alive if not is_gone(p.pid)], alive
assert not os.path.exists(folder) and not os.listdir(os.environ["HOME"])
assert "RAY_AUTH_TOKEN" not in os.environ
"""


@pytest.mark.parametrize(
    "life", ["one fit", pytest.param("restarted, with every call", marks=pytest.mark.long)]
)
def test_local_mode_stays_on_loopback_contacts_nothing_and_leaves_nothing(tmp_path, life):
    (tmp_path / "networks.py").write_text(MODULE)
    (tmp_path / "home").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as proxy:  # It records, and forwards nothing.
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {
            name: url for each in ("http_proxy", "https_proxy") for name in (each, each.upper())
        }
        done = run_program(
            tmp_path, DIGITS + LIFE, life, HOME=str(tmp_path / "home"), no_proxy="", **proxies
        )
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert all(line.startswith("orca: ") for line in done.stderr.splitlines()), done.stderr
    assert not done.stdout  # Where Ray would report a worker's end as a crash.
    assert done.stderr.count("Started Ray on this machine") == 1


ADOPTED = ROOT / "tests/deployment/jobs/adopted_clusters.py"


@pytest.mark.long
def test_the_users_spark_and_ray_are_adopted_and_each_worker_gets_a_gpu(tmp_path, isolated):
    done = run_program(tmp_path, ADOPTED.read_text(), prefix=isolated)
    assert "Using the Ray that is already initialised" in done.stderr


@pytest.mark.long
def test_the_quickstart_is_accurate_and_quiet():
    done = run([sys.executable, ROOT / "examples" / "quickstart.py"])
    assert float(done.stdout.split("Test AUC: ")[1].split()[0]) > 0.74
    assert "'predicted_label': 'yes'" in done.stdout and "epoch 3/3: 100%" in done.stderr
    shown = {line.split(" ")[0] for line in done.stderr.splitlines() if line.strip()}
    stages = {"starting", "moving", "fitting", "building", "preparing"}  # A brief one may not show.
    assert shown <= {"orca:", "epoch", *stages}, done.stderr


@pytest.mark.long
def test_the_notebook_under_a_real_kernel_with_its_cell_run_again(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", 4)
    again = nbformat.v4.new_code_cell("earlier = estimator\n" + notebook.cells[3].source)
    notebook.cells.insert(4, again)
    nbclient.NotebookClient(notebook, timeout=200).execute(env=clean_environment(), cwd=tmp_path)
    training, plot, scores = (cell.outputs for cell in notebook.cells[4:])
    bar, curves = training
    assert "application/vnd.jupyter.widget-view+json" in bar.data and "image/png" in curves.data
    assert ["image/png" in each.data for each in plot] == [True]
    assert "prediction" in scores[0].text


WITHOUT_FILENO = ROOT / "tests/deployment/jobs/without_fileno.py"


def test_ray_starts_where_the_console_is_no_file(tmp_path):
    assert run_program(tmp_path, WITHOUT_FILENO.read_text()).stdout == "True\n"
