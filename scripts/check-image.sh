#!/usr/bin/env bash
# Builds the CPU image with buildah, which needs no Docker engine, and runs two ranks in it.
# Run it as root. The base is a Debian 13 made here, whose gcc 14 thus builds Horovod.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
require buildah mmdebstrap ssh-keygen

export BUILDAH_ISOLATION=chroot
folder=$(mktemp -d)
buildah() { command buildah --storage-driver vfs --root "$folder/store" --runroot "$folder/run" "$@"; }
trap 'rm -rf "$folder"' EXIT

mkdir -p "$work"
if [[ ! -e $work/trixie.tar ]]; then
    mmdebstrap --quiet --variant=apt --include=ca-certificates trixie "$folder/base.tar"
    mv "$folder/base.tar" "$work/trixie.tar"
fi
base=$(buildah from scratch)
buildah add --quiet "$base" "$work/trixie.tar" /
# The build reaches the packages as this machine does, so it trusts what this machine trusts.
buildah copy --quiet "$base" /etc/ssl/certs/ca-certificates.crt /etc/ssl/host-bundle.crt
buildah config --env PIP_CERT=/etc/ssl/host-bundle.crt --env PATH=/usr/local/bin:/usr/sbin:/usr/bin "$base"
buildah commit --quiet --rm "$base" hvdtape-base
buildah build --build-arg BASE_IMAGE=localhost/hvdtape-base -f docker/cpu.Dockerfile -t hvdtape:cpu .

container=$(buildah from localhost/hvdtape:cpu)
inside() { buildah run --env PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe "$container" -- "$@"; }
[[ $(inside id -u) != 0 ]]
[[ -z $(inside find /etc/ssh /home -name '*_key' -o -name 'id_*' -o -name authorized_keys) ]]
inside with-ssh.sh horovodrun -np 2 hvdtape doctor
inside with-ssh.sh horovodrun -np 2 python examples/custom_loop.py

# With mounted keys, its sshd lets its own ssh in. This runs on a private loopback.
mkdir -m 755 "$folder/keys"
ssh-keygen -q -N "" -f "$folder/keys/id_rsa"
cp "$folder/keys/id_rsa.pub" "$folder/keys/authorized_keys"
chmod 644 "$folder"/keys/*
with_keys() {
    unshare --net --pid --fork --mount-proc sh -c 'ip link set lo up && exec "$@"' sh \
        buildah --storage-driver vfs --root "$folder/store" --runroot "$folder/run" \
        run --volume "$folder/keys:/run/secrets/ssh:ro" --env LD_LIBRARY_PATH=/opt/lib --env NCCL_DEBUG=WARN \
        "$container" -- with-ssh.sh "$@"
}
# shellcheck disable=SC2016
with_keys ssh 127.0.0.1 'hvdtape --help && [ "$LD_LIBRARY_PATH $NCCL_DEBUG" = "/opt/lib WARN" ]'
# A host with another key is refused, also with the option that horovodrun passes.
with_keys sh -c 'ssh-keygen -q -N "" -f /tmp/other && /usr/sbin/sshd -p 2223 -f /dev/null -h /tmp/other -o PidFile=none &&
    ssh -o StrictHostKeyChecking=no -p 2223 127.0.0.1 true 2>&1 | grep "Host key verification failed"'
echo "The image works."
