#!/usr/bin/env bash
# Builds the sdist and the wheel, installs the wheel and then this repository's git URL into a
# clean environment outside the checkout, and runs the main job from each.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
prepare .venv constraints.txt '.[dev]'

root=$PWD scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet . "$scratch/source"
python -m build --outdir "$scratch/dist" "$scratch/source" >"$scratch/build.log" 2>&1 ||
    fail "$(cat "$scratch/build.log")"
cp -r examples data "$scratch"
cd "$scratch"
rm -rf source
python -m venv clean
unset PYTHONPATH
for package in dist/*.whl "git+file://$root"; do
    clean/bin/pip install -qq --constraint "$root/constraints.txt" "$package"
    clean/bin/python -c 'import importlib.resources as r; assert (r.files("orca") / "py.typed").is_file()'
    clean/bin/python examples/quickstart.py 2>job.log | grep -E 'Test accuracy: (9[5-9]|100)' ||
        fail "$(cat job.log)"
    clean/bin/pip uninstall -qq --yes orca-estimator
done
echo "The wheel and the git URL both work."
