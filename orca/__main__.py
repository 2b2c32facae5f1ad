"""``python -m orca check``."""

import argparse
import sys

import orca
from orca.errors import OrcaError


def main() -> int:
    """Check a cluster, and return 1 if it has a problem."""
    parser = argparse.ArgumentParser("python -m orca")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="show what orca finds, and try a small fit")
    check.add_argument("--backend", choices=["ray", "spark", "local"])
    check.add_argument("--num-workers", type=int, help="by default, one for each node")
    check.add_argument("--master", help="Spark's master, or sc://host:port; by default local")
    check.add_argument("--ray-address", help="an existing Ray cluster")
    check.add_argument("--staging-dir", help="a folder or URL for the rows to travel through")
    check.add_argument("--timeout", type=float, default=120, help="seconds to wait for resources")
    given = parser.parse_args()
    modes = {"spark://": "standalone", "yarn": "yarn", "k8s://": "k8s"}
    mode = next((m for p, m in modes.items() if (given.master or "").startswith(p)), "local")
    where = {"ray_address": given.ray_address, "staging_dir": given.staging_dir}
    try:
        orca.init_orca_context(mode, master=given.master, **where)
    except (OrcaError, ValueError) as error:
        print(f"Problem: {error}")
        return 1
    backend = given.backend or "torch_distributed"
    report = orca.check_cluster(
        backend=backend, num_workers=given.num_workers, timeout=given.timeout
    )
    return 0 if report["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
