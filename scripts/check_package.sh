#!/usr/bin/env bash
# Builds the sdist and the wheel, installs the wheel and then this repository's git URL into a
# clean environment outside the checkout, and runs the quickstart from each. It serves a forecast
# from an environment with the export's requirements alone. Then it tries each extra: its absence
# must be named, and by itself it must be enough.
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
    clean/bin/python examples/quickstart.py 2>job.log | grep -E 'Test AUC: 0.6[0-9]' ||
        fail "$(cat job.log)"
    clean/bin/pip uninstall -qq --yes orca-estimator
done

wheel=$(echo dist/*.whl)
clean/bin/pip install -qq --no-deps "$wheel"
clean/bin/python examples/daily_flights.py >job.log 2>&1 || fail "$(cat job.log)"
python -m venv serving
serving/bin/pip install -qq --requirement daily-flights/requirements.txt
serving/bin/pip install -qq --no-deps "$wheel"
serving/bin/python -c 'import orca
days = [{"origin": "JFK", "day": f"2014-01-{day:02}", "count": 55} for day in range(1, 29)]
assert orca.load_model("daily-flights").forecast(days)["prediction"].between(45, 65).all()'

clean/bin/pip freeze >bare
for extra in automl connect delta lightning mlflow onnx plot s3 tensorboard text zookeeper; do
    ! clean/bin/python "$root/scripts/use_extra.py" $extra 2>job.log &&
        tail -n 1 job.log | grep -E "needs the extra $extra|No module named '$extra'" ||
        fail "Without $extra: $(cat job.log)"
    clean/bin/pip install -qq --constraint "$root/constraints.txt" "${wheel}[$extra]"
    clean/bin/python "$root/scripts/use_extra.py" $extra 2>job.log || fail "$extra: $(cat job.log)"
    clean/bin/pip freeze | grep -vxFf bare | xargs clean/bin/pip uninstall -qq --yes
done
echo "The wheel, the git URL, serving and each extra work."
