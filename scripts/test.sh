#!/usr/bin/env bash
# Sets everything up and runs every check.
#
#   --all      also the long tests: Jupyter, torch.compile, a Hugging Face model
#   --oldest   only the tests, on Spark 3.5 and the oldest Ray, pyarrow, NumPy and pandas
#   --runtime NAME   only the tests, on the packages of a file in scripts/runtimes
#
# Other arguments go to pytest. -m "not cluster" leaves out all that needs Spark or Ray.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh

oldest=false runtime='' types='' long=() arguments=() packages=('.[dev]')
while [ $# -gt 0 ]; do
    case $1 in
        --all) long=(--all) ;;
        --oldest) oldest=true ;;
        --runtime) runtime=${2:?--runtime needs a name} && shift ;;
        *) arguments+=("$1") ;;
    esac
    shift
done

if [ -n "$runtime" ]; then
    prepare_runtime "$runtime"
elif $oldest; then
    prepare .venv-oldest constraints-oldest.txt "${packages[@]}"
else
    prepare .venv constraints.txt "${packages[@]}"
    ruff check .
    ruff format --check .
    lint-imports
    mkdocs build
    # mypy's first run is long, so it takes the time in which the tests wait.
    report=$(mktemp)
    trap 'rm -f "$report"' EXIT
    nice -n 19 mypy >"$report" 2>&1 &
    types=$!
fi
# The tests start many processes. Where Python is told not to keep bytecode, each would compile these.
python -m compileall -qq orca tests
# torch's idle threads would spin on a core that the other tests need.
export GOMP_SPINCOUNT=2000
status=0
if [ ${#arguments[@]} -gt 0 ]; then
    pytest "${long[@]}" "${arguments[@]}" || status=$?
else
    # The tests of Spark and Ray often wait, and the others fill the second core meanwhile.
    log=$(mktemp)
    # A job in the background would ignore Ctrl-C, which some tests send.
    python -c 'import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execvp("pytest", ["pytest", *sys.argv[1:]])' "${long[@]}" -m "not cluster" -p no:cacheprovider >"$log" 2>&1 &
    others=$!
    pytest "${long[@]}" -m cluster || status=$?
    wait "$others" || status=$?
    cat "$log"
    rm -f "$log"
fi
if [ -n "$types" ]; then
    wait "$types" || status=$?
    echo "mypy: $(cat "$report")"
fi
exit "$status"
