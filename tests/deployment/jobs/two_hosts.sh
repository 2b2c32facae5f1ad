# Starts a Ray cluster of two hosts, and runs its arguments on the first.
set -e

export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$RANDOM$RANDOM$RANDOM
unset RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER
node() {  # With a HOME, a /dev/shm and a /tmp/ray of its own.
    mkdir -p "$1" /tmp/ray && echo '{}' >"$1/ray_bootstrap_config.yaml"
    mount -t tmpfs none /dev/shm && mount -t tmpfs none /tmp/ray
    env -u PYTHONPATH HOME="$PWD/$1" "$NODES/ray" start --num-cpus 2 --node-ip-address "$1" \
        --object-store-memory 100000000 "${@:2}"
}
export -f node
unshare --net --mount sleep infinity &
other=$!
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.1; done
ip link add near type veth peer name far netns $other
ip address add 10.77.0.1/24 dev near && ip link set near up
there() { nsenter --target $other --net --mount --wd="$PWD" bash -ec "$1"; }
there 'ip link set lo up && ip address add 10.77.0.2/24 dev far && ip link set far up'
node 10.77.0.1 --head --port 6379 --include-dashboard false
there 'node 10.77.0.2 --address 10.77.0.1:6379'
"$@"
