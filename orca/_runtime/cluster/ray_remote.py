"""Joins the user's own Ray cluster from any machine, and finds what its autoscaler could add."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from typing import Any

import psutil

from orca._runtime.cluster import janitor, ray_embedded, ray_token
from orca.errors import ClusterError

# A node that ends when its input does, and so with the driver. It leaves no note of the cluster's
# address, which a later ray.init() on this machine would follow.
_NODE = """
import os, signal, sys, threading
from ray.scripts.scripts import main
sys.modules["ray"]._private.utils.write_ray_address = lambda *given, **more: None
watch = lambda: (os.read(0, 1), os.kill(os.getpid(), signal.SIGTERM))
threading.Thread(target=watch, daemon=True).start()
main()
"""
_CLIENT_ATTEMPTS = 8


def join(address: str, timeout: float, stack: contextlib.ExitStack) -> None:
    """Connect to a cluster, and push the cleanup that disconnects onto ``stack``."""
    import ray

    ray_token.present(stack)
    options: dict[str, Any] = {}
    try:
        host, _, port = address.split("://")[-1].rpartition(":")
        if port.isdigit():  # Ray itself would retry for minutes.
            with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as probe:
                own = probe.getsockname()[0]
            if "://" not in address and not _has_node(port):
                _start_node(address, own, timeout, stack)
                # Or the driver may give the head's address as its own, and no answer reaches it.
                options["_node_ip_address"] = own
        _connect(address, options)
    except Exception as error:
        raise ClusterError(
            f"Cannot join the Ray cluster at {address}: {error}\nCheck the address, that the "
            "cluster has the same Ray and Python, and that RAY_AUTH_TOKEN holds its token."
        ) from error
    stack.callback(ray.shutdown)


def _connect(address: str, options: dict[str, Any]) -> None:
    """Call ``ray.init``, and retry if the process that a head forks for a ``ray://`` driver dies.

    The head forks while gRPC's threads run, which now and then aborts the child.
    """
    import ray

    for left in reversed(range(_CLIENT_ATTEMPTS)):
        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR, **options)
        except ConnectionAbortedError:  # Its text depends on when the head notices.
            if not left:
                raise
        else:
            return


def _has_node(port: str) -> bool:
    """Whether a node of the cluster runs here, and not just in a container visible from here."""
    for process in psutil.process_iter(["cmdline"]):
        options = dict(each.partition("=")[::2] for each in process.info["cmdline"] or ())
        if options.get("--gcs-address", "").endswith(f":{port}"):
            if os.path.exists(options.get("--raylet_socket_name", "")):
                return True
    return False


def _start_node(address: str, own: str, timeout: float, stack: contextlib.ExitStack) -> None:
    """Start the local node that a driver needs. It has no CPUs or GPUs, so it gets no workers."""
    options = ["--num-cpus=0", "--num-gpus=0", f"--object-store-memory={1 << 30}", "--block"]
    options.append(f"--node-ip-address={own}")
    options.append(ray_embedded.NO_JOB_AGENT)
    log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    node = subprocess.Popen(
        [sys.executable, "-u", "-c", _NODE, "start", f"--address={address}", *options],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env={**os.environ, **ray_embedded.NO_REPORTS},
        start_new_session=True,
    )
    assert node.stdin is not None
    deadline = time.monotonic() + max(timeout, 60)
    try:
        while b"runtime started" not in (said := os.pread(log.fileno(), 1 << 20, 0)):
            if node.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"no node starts here. {said[-600:].decode(errors='replace')}")
            time.sleep(0.1)
    finally:
        stack.enter_context(janitor.ending(node))
        stack.callback(node.stdin.close)


def possible_nodes() -> list[dict[str, float]] | None:
    """Return the resources of each node that the autoscaler may have, or None if it hides them."""
    import ray

    def look() -> list[dict[str, Any]] | None:  # Nested, as the head may lack orca.
        import psutil
        import yaml

        lines = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
        for line in lines:
            if any("autoscaler" in each and each.endswith("monitor.py") for each in line):
                files = [e.partition("=")[2] for e in line if e.startswith("--autoscaling-config=")]
                if not files:
                    return []
                with open(os.path.expanduser(files[0])) as file:
                    config = yaml.safe_load(file)
                most = min(config.get("max_workers", 2), 1000)
                head = config.get("head_node_type")
                return [
                    # Ray detects the CPUs if the config gives none, so assume many.
                    {"CPU": 1000, **(kind.get("resources") or {})}
                    for name, kind in config["available_node_types"].items()
                    for _ in range(min(kind.get("max_workers", most), most) + (name == head))
                ]
        return None  # As with KubeRay, whose autoscaler has a container of its own.

    on_head = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})(look)
    with contextlib.suppress(Exception):
        return ray.get(on_head.remote(), timeout=30)
    return None
