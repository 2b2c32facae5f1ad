#!/usr/bin/env bash
# Sets everything up, trains on the digits with 2 workers, and prints the test accuracy.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
prepare .venv constraints.txt .
exec python examples/quickstart.py
