"""Hosts that share nothing but a network, for a program that runs in ``isolated`` namespaces.

Each has its own network, PID, mount and host name, its own /tmp, HOME and Python, and no orca.
"""

import os
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pyspark

from tests.deployment.jobs import JOBS
from tests.support import ROOT, wait_until

DRIVER, MASTER = "10.88.0.1", "spark://10.88.0.1:7077"
# The same path everywhere, which leads to another environment on each host.
PYTHON = "/tmp/python"
_SITE = sysconfig.get_paths()["purelib"]


def ip(words, inside=None):
    prefix = ["nsenter", "--net", "--target", str(inside)] if inside else []
    subprocess.run([*prefix, "ip", *words.split()], check=True)


class Hosts:
    """Making it puts this process on their network. They end with its PID namespace."""

    def __init__(self):
        for words in "link add name lan type bridge", f"address add {DRIVER}/24 dev lan":
            ip(words)
        ip("link set lan up")
        names = [socket.gethostname(), *(f"host{number}" for number in range(2, 6))]
        lines = [f"10.88.0.{number} {name}\n" for number, name in enumerate(names, 1)]
        Path("hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        subprocess.run(["mount", "--bind", "hosts", "/etc/hosts"], check=True)
        os.environ.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)
        scala = "2.12" if pyspark.__version__ < "4" else "2.13"
        os.environ.update(SPARK_HOME=pyspark.__path__[0], SPARK_SCALA_VERSION=scala)
        os.environ.update(SPARK_LOCAL_IP=DRIVER, PYSPARK_PYTHON=PYTHON)
        os.environ["PYSPARK_DRIVER_PYTHON"] = sys.executable
        self._running, self._commands, self._links = {}, {}, 0

    def start(self, number, command=None):
        """Start a host, or start it again."""
        command = self._commands[number] = command or self._commands[number]
        kept = [each for each in {str(ROOT), sys.prefix} if each.startswith("/tmp/")]
        hidden = [ROOT / "orca", ROOT / "tests", *Path(_SITE).glob("orca")]
        passed = ("SPARK_HOME", "SPARK_SCALA_VERSION", "JAVA_HOME", "RAY_USAGE", "RAY_AUTH_")
        passed += ("LD_PRELOAD",)
        variables = {key: each for key, each in os.environ.items() if key.startswith(passed)}
        variables |= {"NAME": f"host{number}", "ADDRESS": (address := f"10.88.0.{number}")}
        variables |= {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/tmp/home"}
        variables |= {"KEPT": " ".join(sorted(kept)), "HIDDEN": " ".join(map(str, hidden))}
        variables |= {"BASE": sys.executable, "SITE": _SITE, "COMMAND": command}
        variables |= {"SPARK_LOCAL_IP": address, "SPARK_DAEMON_JAVA_OPTS": _QUICK}
        apart = ["unshare", "--net", "--pid", "--mount", "--uts", "--fork", "--kill-child"]
        with open(f"host{number}.log", "a") as log:
            host = self._running[number] = subprocess.Popen(
                [*apart, "--mount-proc", "bash", JOBS / "boot_host.sh"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=variables,
            )
        own = os.readlink("/proc/self/ns/net")
        wait_until(lambda: os.readlink(f"/proc/{host.pid}/ns/net") != own)
        self._links += 1
        peer = f"peer name eth0 address 02:00:00:00:00:0{number} netns {host.pid}"
        ip(f"link add name link{self._links} type veth {peer}")
        ip(f"link set link{self._links} master lan up")
        host.stdin.write(b"go\n")
        host.stdin.close()

    def lose(self, number):
        host = self._running.pop(number)
        host.kill()
        host.wait()

    def block(self, number, target, action="add"):
        """Keep a host from calling another at the ports that the system hands out."""
        rule = f"to 10.88.0.{target} ipproto tcp sport 32768-60999 dport 32768-60999 prohibit"
        ip(f"rule {action} {rule}", self._running[number].pid)

    def spark(self, count, cores):
        """Start a standalone cluster, and return settings for its executors."""
        launch = f"{pyspark.__path__[0]}/bin/spark-class org.apache.spark.deploy"
        variables = os.environ | {"SPARK_DAEMON_JAVA_OPTS": _QUICK}
        with open("master.log", "w") as log:
            command = f"{launch}.master.Master --host {DRIVER}".split()
            subprocess.Popen(command, stdout=log, stderr=log, env=variables)
        for number in range(2, count + 2):
            size = f"--cores {cores} --memory 2g --port 7078 --work-dir /tmp/work"
            self.start(number, f"exec {launch}.worker.Worker {size} {MASTER}")
        wait_until(lambda: Path("master.log").read_text().count("Registering worker") >= count, 120)
        # Spark's own ports are fixed, so that blocking the others leaves it alone.
        conf = {
            "spark.driver.port": 7100,
            "spark.blockManager.port": 7200,
            "spark.log.level": "ERROR",
        }
        conf |= {"spark.driver.host": DRIVER, "spark.executor.extraJavaOptions": _QUICK}
        return conf | {"spark.ui.enabled": False, "spark.sql.shuffle.partitions": 2}


_QUICK = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
