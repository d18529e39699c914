#!/bin/sh
# The images' entry point: starts sshd if keys are mounted, then runs the command.
set -eu

keys=/run/secrets/ssh
if [ -e "$keys/authorized_keys" ]; then
    mkdir -p "$HOME/.ssh"
    # ssh refuses a private key that others can read, as a mounted one often is.
    install -m 600 "$keys/id_rsa" "$HOME/.ssh/id_rsa"
    [ -e "$HOME/.ssh/host_key" ] || ssh-keygen -q -t ed25519 -N "" -f "$HOME/.ssh/host_key"
    /usr/sbin/sshd
fi
exec "$@"
