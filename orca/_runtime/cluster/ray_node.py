"""Runs a Ray node inside a long-running Spark task."""

import contextlib
import os
import tempfile
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

from orca._runtime.cluster import janitor, memory, patches, ray_embedded
from orca._runtime.cluster.connections import SignedLink
from orca._runtime.cluster.long_task import Arrival, Role, end_with_its_children

# The limits of a node's object store, which holds only jobs. The first is Ray's own.
_LEAST_STORE_BYTES = 80 << 20
_MOST_STORE_BYTES = 2 << 30


@dataclass(frozen=True)
class RayNode(Role):
    """The role of a task's process that runs ``ray start``.

    The driver sends it the head's address. It replies only to report a failure.
    """

    packages = ("ray", "torch")
    # The driver's version of Ray.
    version: str
    cpus: int
    gpus: int
    # The bytes that the executor's container leaves to the node, if it is in one.
    allowance: int | None
    # Environment variables for the node, including Ray's token.
    variables: dict[str, str] = field(repr=False)

    def play(self, link: SignedLink, arrival: Arrival) -> None:
        """Run a Ray node until the driver disconnects or Ray fails."""
        os.environ.update(self.variables)
        folder = tempfile.mkdtemp(prefix="orca-", dir="/tmp")  # Short, as it holds Unix sockets.
        os.environ["RAY_TMPDIR"] = folder
        os.environ["RAY_START_HOOK"] = f"{__name__}.{use_own_folder.__name__}"
        with janitor.watching(folder):  # This process ends by a kill, and the janitor cleans up.
            try:
                self._run(link, arrival)
            except BaseException as error:
                link.send(f"{type(error).__name__}: {error}")
            finally:
                end_with_its_children()

    def _run(self, link: SignedLink, arrival: Arrival) -> None:
        import ray
        from ray.scripts.scripts import cli

        if ray.__version__ != self.version:
            raise RuntimeError(
                f"{arrival.address} has Ray {ray.__version__}, and the driver has {self.version}."
            )
        head, name = link.receive()
        threading.Thread(target=_end_with_the_link, args=(link,), daemon=True).start()
        memory_bytes = min(memory.limits().values())
        memory_bytes = min(memory_bytes, self.allowance or memory_bytes)
        store_bytes = min(max(memory_bytes // 16, _LEAST_STORE_BYTES), _MOST_STORE_BYTES)
        options = {
            "address": head,
            "node-name": name,
            "node-ip-address": arrival.address,
            "num-cpus": self.cpus,
            "num-gpus": self.gpus,
            "memory": memory_bytes // 4,
            "object-store-memory": store_bytes,
            # The system chooses the workers' ports, as a machine may have several nodes.
            "min-worker-port": 0,
            "max-worker-port": 0,
        }
        if any(each.name == "include_log_monitor" for each in cli.commands["start"].params):
            options["include-log-monitor"] = False  # Ray 2.37 lacks this option.
        arguments = [f"--{key}={value}" for key, value in options.items()]
        with patches.minimal_agent():
            cli(["start", "--block", ray_embedded.NO_JOB_AGENT, *arguments], standalone_mode=False)


def use_own_folder(parameters: SimpleNamespace, head: bool) -> None:
    """Give a node its private folder. ``ray start`` calls this hook.

    Older Rays ignore ``--temp-dir``, and would make the head's path here, open to all users.
    """
    parameters.temp_dir = os.path.join(os.environ["RAY_TMPDIR"], "r")
    del os.environ["RAY_START_HOOK"]


def _end_with_the_link(link: SignedLink) -> None:
    with contextlib.suppress(OSError):
        link.receive()
    end_with_its_children()
