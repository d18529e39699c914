#!/bin/sh
# The images' entry point: starts sshd if keys are mounted, then runs the command.
set -eu

keys=/run/secrets/ssh
if [ -e "$keys/authorized_keys" ]; then
    mkdir -p "$HOME/.ssh"
    # ssh refuses a private key that others can read, as a mounted one often is.
    install -m 600 "$keys/id_rsa" "$HOME/.ssh/id_rsa"
    echo "* $(ssh-keygen -y -f "$HOME/.ssh/id_rsa")" >"$HOME/.ssh/known_hosts"
    # A rank that comes by SSH would otherwise have none of the container's settings.
    settings='LD_LIBRARY_PATH|(CUDA|FI|HOROVOD|HVDTAPE|KERAS|NCCL|NVIDIA|TF|UCX|XLA)_[A-Z0-9_]+'
    env | sed -E -n "/^($settings)=/p" >"$HOME/.ssh/environment"
    /usr/sbin/sshd
fi
exec "$@"
