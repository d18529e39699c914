#!/usr/bin/env bash
# Runs a command in a new network namespace, where two ranks have 1 Gbit/s each way, or as many
# Mbit/s as LINK_MBIT says.
set -euo pipefail

if [[ ${1:-} != --inside ]]; then
    exec unshare --net --map-root-user "$0" --inside "$@"
fi
shift
ip link set lo up
# Otherwise ranks on one machine would not use the link.
export LINK_MBIT=${LINK_MBIT:-1000} HVDTAPE_SHARED_MEMORY=${HVDTAPE_SHARED_MEMORY:-0}
# Both directions share this rate.
tc qdisc replace dev lo root tbf rate "$((2 * LINK_MBIT))mbit" burst 1mb latency 100ms
export OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
exec "$@"
