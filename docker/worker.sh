#!/bin/bash
# A worker's first process. Ranks that came by SSH are not its children, so no SIGTERM for the
# container would reach them. It passes one on, and waits while they write their backup.
set -u

in_a_job() { grep --quiet --no-messages --null-data -E '^(OMPI_COMM_WORLD|HOROVOD)_RANK=' "/proc/$1/environ"; }

stop_ranks() {
    local folder pid parent ranks=()
    for folder in /proc/[0-9]*; do
        pid=${folder#/proc/}
        parent=$(sed -n 's/^PPid:\s*//p' "$folder/status" 2>/dev/null)
        # A rank's own children, such as a data loader's workers, must live until it is done.
        if in_a_job "$pid" && ! in_a_job "$parent"; then
            kill -TERM "$pid" && ranks+=("$pid")
        fi
    done
    for pid in "${ranks[@]}"; do
        while in_a_job "$pid"; do sleep 0.1; done
    done
    sleep 1 # For the launcher to learn how they have ended.
    exit 143
}

trap stop_ranks TERM
sleep infinity &
wait
