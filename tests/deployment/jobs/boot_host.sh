# Sets up a host of hosts.py in its new namespaces, and runs $COMMAND there.
set -e

read -r _
hostname "$NAME"
ip link set lo up && ip address add "$ADDRESS/24" dev eth0 && ip link set eth0 up
mount -t tmpfs none /mnt && mount -t tmpfs none /dev/shm
for folder in $KEPT; do
    mkdir -p "/mnt/${folder#/tmp/}" && mount --rbind "$folder" "/mnt/${folder#/tmp/}"
done
cd / && mount --rbind /mnt /tmp && cd /tmp
for folder in $HIDDEN; do mount -t tmpfs none "$folder"; done
mkdir "$HOME" && echo '{}' >"$HOME/ray_bootstrap_config.yaml"
own=/tmp/python-of-$NAME
"$BASE" -m venv --without-pip "$own"
site=$(echo "$own"/lib/python3.*[0-9]/site-packages | cut -d ' ' -f 1)
echo "$SITE" >"$site/dependencies.pth"
find "$SITE" -maxdepth 1 -name 'distutils*.pth' -exec cp {} "$site" ';' # For pyspark 3.5.
printf '#!/bin/sh\nexec %s "$@"\n' "$own/bin/python" >/tmp/python
printf '#!%s\nfrom ray.scripts.scripts import main\nmain()\n' "$own/bin/python" >"$own/bin/ray"
chmod +x /tmp/python "$own/bin/ray"
if /tmp/python -c 'import orca.errors' 2>/dev/null; then exit 1; fi
eval "$COMMAND"
