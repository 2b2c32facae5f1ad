# Sourced by the other scripts, which run in the repository's root.

fail() {
    echo "$1" >&2
    exit 1
}

require_java() {
    local java=${JAVA_HOME:+$JAVA_HOME/bin/}java version
    version=$("$java" -version 2>&1 | sed -nE 's/.*version "(1\.)?([0-9]+).*/\2/p' | head -n 1) || true
    [ "${version:-0}" -ge 17 ] ||
        fail "orca needs Java 17 or later (found: ${version:-none}). Install openjdk-17-jre-headless, or correct JAVA_HOME."
}

find_python() {
    local name
    for name in ${PYTHON:-python3 python3.11 python3.12 python3.13}; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    fail "orca needs Python 3.11 or later. Install it, or set PYTHON to its path."
}

# prepare FOLDER CONSTRAINTS TARGET [PACKAGE...]: brings a virtual environment up to date, and enters it.
prepare() {
    local folder=$1 constraints=$2 python stamp
    shift 2
    require_java
    python=$(find_python) || exit 1
    stamp=$folder/installed-$( (pwd; echo "$*"; cat pyproject.toml "$constraints") | cksum | cut -d ' ' -f 1)
    if [ ! -e "$stamp" ]; then
        echo "Installing into $folder. This takes a few minutes, once." >&2
        [ -x "$folder/bin/pip" ] || "$python" -m venv "$folder" ||
            fail "$python cannot make a virtual environment. Install python3-venv."
        # An older pip ignores the pins for pyspark[connect], and downloads one Spark after another.
        "$folder/bin/pip" install -qq 'pip>=23.3'
        local install=("$folder/bin/pip" install -qq --no-compile --constraint "$constraints")
        # pip uses one core, and pyspark, which it must build, takes as long as the other large ones.
        "${install[@]}" --no-deps pyspark &
        "${install[@]}" torch 'ray[default]' pandas pyarrow
        wait $!
        # Most of pip's time would go on this, on one core. Some packages hold files that cannot compile.
        local compile=("$folder/bin/python" -W ignore -m compileall -qq -x '/tests/')
        "${compile[@]}" "$folder"/lib/*/site-packages/{torch,sympy,ray,pyspark,pandas} &
        "${install[@]}" --editable "$@"
        wait $! || true
        "${compile[@]}" -j 0 "$folder/lib" || true
        touch "$stamp"
    fi
    export PATH=$PWD/$folder/bin:$PATH
}

# prepare_runtime NAME: builds a platform's packages, adds orca as the manual says, and enters that.
prepare_runtime() {
    local list=scripts/runtimes/$1.txt folder=$PWD/.venv-$1 stamp scratch
    [ -e "$list" ] || fail "There is no runtime $1. There are: $(basename -s .txt scripts/runtimes/* | xargs)."
    require_java
    command -v micromamba >/dev/null || fail "--runtime needs micromamba, for other Pythons and torches."
    local pip=("$folder/bin/python" -m pip -qq --disable-pip-version-check)
    stamp=$folder/installed-$(cksum <"$list" | cut -d ' ' -f 1)
    if [ ! -e "$stamp" ]; then
        echo "Installing into $folder. This takes several minutes, once." >&2
        rm -rf "$folder"
        local conda
        read -ra conda < <(sed -n 's/^# conda: //p' "$list")
        micromamba create -qy -p "$folder" -c conda-forge --override-channels pip "${conda[@]}"
        if grep -q '^pandas==1' "$list"; then
            "${pip[@]}" install -c <(grep ^setuptools "$list") setuptools 'cython<3'
            CFLAGS='-O0 -g0' "${pip[@]}" install --no-build-isolation --no-deps "$(grep ^pandas "$list")"
        fi
        "${pip[@]}" install -r "$list" pytest pytest-timeout hypothesis matplotlib pillow tensorboard \
            alembic 'sqlalchemy<2.1' flask gunicorn 'starlette<1' nbclient ipykernel grimp
        touch "$stamp"
    fi
    # conda's packages need its C++ library, also where one of pip's would load the system's first.
    export PATH=$folder/bin:$PATH LD_PRELOAD=$folder/lib/libstdc++.so.6
    "${pip[@]}" uninstall --yes orca-estimator
    scratch=$(mktemp -d)
    cp -r orca pyproject.toml README.md LICENSE "$scratch"
    "${pip[@]}" wheel --no-deps --wheel-dir "$scratch" "$scratch"
    python -m pip list --format freeze >"$scratch/before"
    "${pip[@]}" install --no-deps "$scratch"/orca_estimator-*.whl torchmetrics lightning-utilities
    ! python -m pip list --format freeze | grep -vxFf - "$scratch/before" ||
        fail "Installing orca changed these packages."
    ! { python -m pip check || true; } | grep -i '^orca' || fail "The runtime is outside orca's bounds."
    rm -rf "$scratch"
}
