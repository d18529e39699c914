#!/usr/bin/env bash
# Trains on up to four "hosts", started from a fifth: network namespaces, each with its own address
# and host name. It tries horovodrun with MPI and with Gloo, 16 ranks, the MPIJob's commands with an
# eviction, and an elastic job that loses a link. Run it as root, with 12 GB of memory.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
require ip ssh ssh-keygen unshare /usr/sbin/sshd
isolate "$@"

mkdir -p /run/sshd /run/keys /run/netns /run/bin /run/etc/{upper,work}
mount -t overlay none -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work /etc
{ echo 127.0.0.1 localhost && printf '10.77.0.%d %s\n' 1 a 2 b 3 c 4 d 5 launcher; } >/etc/hosts
for key in host user; do ssh-keygen -q -t ed25519 -N "" -f "/run/keys/$key"; done
echo "* $(cat /run/keys/host.pub)" >/run/keys/known_hosts
echo 'UserKnownHostsFile /run/keys/known_hosts' >/etc/ssh/ssh_config

# This `python` notes on which host each rank runs.
cat >/run/bin/python <<END
#!/bin/sh
echo "\${OMPI_COMM_WORLD_RANK:-\$HOROVOD_RANK} \$(hostname)" >>/run/ranks
exec "$(command -v python)" "\$@"
END
chmod +x /run/bin/python
yaml='import sys, yaml
job = yaml.safe_load(open("docker/mpijob.yaml"))["spec"]["mpiReplicaSpecs"]
print(*job[sys.argv[1]]["template"]["spec"]["containers"][0]["args"], sep="\n")'
mapfile -t mpijob < <(python -c "$yaml" Launcher | sed 's|^/backups|/run/backups|')
mapfile -t worker < <(python -c "$yaml" Worker)
export PATH=/run/bin:$root/docker:$PATH
set_path=PATH=$PATH # Set after the login shell's own files, which may put another Python first.

# on HOST COMMAND...: each host has its own name and shared memory.
on() {
    # shellcheck disable=SC2016
    ip netns exec "$1" unshare --uts sh -c 'hostname "$0" && mount -t tmpfs none /dev/shm && exec "$@"' "$@"
}
sshd=(/usr/sbin/sshd -f /dev/null -h /run/keys/host -o PidFile=none -o StrictModes=no
    -o AuthorizedKeysFile=/run/keys/user.pub -o AuthenticationMethods=publickey
    -o "ForceCommand=env ${set_path@Q} sh -c \"\$SSH_ORIGINAL_COMMAND\"")
ip link add switch up type bridge
for host in a:1 b:2 c:3 d:4 launcher:5; do
    name=${host%:*}
    ip netns add "$name"
    ip link add "to-$name" up master switch type veth peer eth0 netns "$name"
    ip -n "$name" address add "10.77.0.${host#*:}/24" dev eth0
    ip -n "$name" link set eth0 up
    ip -n "$name" link set lo up
    on "$name" "${sshd[@]}" -p 2222
done

# expect_hosts HOSTS COMMAND...: runs it on the launcher. HOSTS names each rank's host.
expect_hosts() {
    : >/run/ranks
    on launcher timeout 600 "${@:2}"
    found=$(sort --numeric-sort /run/ranks | cut -d' ' -f2 | xargs)
    [[ $found == "$1" ]] || { echo "The ranks ran on $found, and not on $1." >&2 && exit 1; }
}

for way in "--mpi horovod" "--mpi mpi" "--gloo horovod"; do
    echo "horovodrun ${way% *}, engine ${way#* }, with an SSH port and key of its own"
    HVDTAPE_BACKEND=${way#* } expect_hosts "a a b b" horovodrun --disable-cache "${way% *}" \
        -p 2222 -i /run/keys/user -np 4 -H a:2,b:2 python -m tests.programs.several_hosts aabb
done

echo "16 ranks on four hosts"
expect_hosts "a a a a b b b b c c c c d d d d" horovodrun --disable-cache --mpi --cycle-time-ms 10 \
    -p 2222 -i /run/keys/user -np 16 -H a:4,b:4,c:4,d:4 \
    python -m tests.programs.several_hosts aaaabbbbccccdddd

echo "The MPIJob's command, with the names, files and variables that its operator sets"
printf 'Port 2222\nIdentityFile /run/keys/user\n' >>/etc/ssh/ssh_config
printf '10.77.0.1 worker-0.job.default.svc\n10.77.0.2 worker-1.job.default.svc\n' >>/etc/hosts
mkdir -p /etc/mpi
printf 'worker-%d.job.default.svc slots=1\n' 0 1 >/etc/mpi/hostfile
OMPI_MCA_orte_default_hostfile=/etc/mpi/hostfile OMPI_MCA_orte_keep_fqdn_hostnames=true \
    expect_hosts "a b" "${mpijob[@]}" --epochs 2

echo "The MPIJob's second worker is evicted"
sed -i '1i Host worker-1.*\n  Port 2223\nHost *' /etc/ssh/ssh_config
# As in a pod, the worker's command is the first process, and the only one that gets the signal.
on b unshare --pid --fork --mount-proc sh -c "${sshd[*]@Q} -p 2223 && exec ${worker[*]@Q}" &
on launcher timeout 300 "${mpijob[@]}" --epochs 100000 &>/run/evicted.log &
launcher=$!
timeout 200 sh -c 'until grep --quiet "Epoch 3/" /run/evicted.log; do sleep 0.1; done'
for pid in $(ip netns pids b); do
    ! grep --quiet --perl-regexp '^NSpid:.*\d\t1$' "/proc/$pid/status" || kill -TERM "$pid"
done
wait "$launcher" && exit 1
grep "Rank 1 got SIGTERM.*holds a backup" /run/evicted.log
ls /run/backups/job/*.json
sed -i 1,3d /etc/ssh/ssh_config

echo "An elastic job, whose rank 0 is cut off"
printf '#!/bin/sh\necho a:1\necho b:1\n' >/run/bin/discover
chmod +x /run/bin/discover
touch /run/elastic.log
on launcher timeout 300 horovodrun --disable-cache -np 2 --min-np 1 --gloo-timeout-seconds 10 \
    --host-discovery-script discover python examples/elastic_fit.py --epochs 40 &>/run/elastic.log &
timeout 200 sh -c 'until grep --quiet "Epoch 3/" /run/elastic.log; do sleep 0.1; done' || true
first=$(grep --only-matching --perl-regexp 'rank 0 of 2 is process \K\d+' /run/elastic.log)
ip link set "to-$(ip netns identify "$first")" down
wait $! || { cat /run/elastic.log && exit 1; }
grep "left: it stopped answering. Training goes on with 1 ranks" /run/elastic.log
grep "test accuracy" /run/elastic.log
[[ ! -e /proc/$first ]]
echo "All checks on several hosts passed."
