#!/usr/bin/env bash
# Trains on two "hosts", with MPI and with Gloo: network namespaces, each with its own address,
# host name and sshd. Run it as root.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
require ip ssh ssh-keygen unshare nsenter /usr/sbin/sshd

if [[ ${1:-} != --inside ]]; then
    set_up
    # When this script ends, its namespaces end, and with them every process and mount in them.
    exec unshare --net --mount --uts --pid --fork --kill-child --mount-proc "$0" --inside
fi

mount -t tmpfs none /run
mkdir /run/sshd /run/keys /run/netns
printf '127.0.0.1 localhost\n10.77.0.1 a\n10.77.0.2 b\n' >/run/keys/hosts
for key in host user; do ssh-keygen -q -t ed25519 -N "" -f "/run/keys/$key"; done
echo "a,b,10.77.0.1,10.77.0.2 $(cat /run/keys/host.pub)" >/run/keys/known_hosts
printf 'IdentityFile /run/keys/user\nUserKnownHostsFile /run/keys/known_hosts\n' >/run/keys/ssh_config
mount --bind /run/keys/hosts /etc/hosts
mount --bind /run/keys/ssh_config /etc/ssh/ssh_config

ip netns add a
ip netns add b
ip link add eth0 netns a type veth peer eth0 netns b
# on HOST COMMAND...: each host has its own name and shared memory.
on() {
    # shellcheck disable=SC2016
    ip netns exec "$1" unshare --uts sh -c 'hostname "$0" && mount -t tmpfs none /dev/shm && exec "$@"' "$@"
}
for host in a:1 b:2; do
    ip -n "${host%:*}" address add "10.77.0.${host#*:}/24" dev eth0
    ip -n "${host%:*}" link set eth0 up
    ip -n "${host%:*}" link set lo up
    on "${host%:*}" /usr/sbin/sshd -f /dev/null -h /run/keys/host -o PidFile=none -o StrictModes=no \
        -o AuthorizedKeysFile=/run/keys/user.pub -o AuthenticationMethods=publickey -o "SetEnv=PATH=$PATH"
done

for way in "--mpi horovod" "--mpi mpi" "--gloo horovod"; do
    echo "horovodrun ${way% *}, engine ${way#* }"
    HVDTAPE_BACKEND=${way#* } on a timeout 300 horovodrun --disable-cache "${way% *}" -np 4 -H a:2,b:2 \
        python -m tests.programs.two_hosts
done
