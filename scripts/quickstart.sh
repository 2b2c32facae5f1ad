#!/usr/bin/env bash
# Sets everything up, trains on the flights, prints the test AUC and scores a new flight.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
prepare .venv constraints.txt .
exec python examples/quickstart.py
