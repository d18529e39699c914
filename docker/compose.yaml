# A launcher and two workers. docs/clusters.md says how to make ./keys first.
x-node: &node
  image: hvdtape:cpu
  build:
    context: ..
    dockerfile: docker/cpu.Dockerfile
  init: true
  shm_size: 1gb
  volumes:
    - ./keys:/run/secrets/ssh:ro

services:
  worker1: &worker
    <<: *node
    command: [worker.sh]
  worker2: *worker
  launcher:
    <<: *node
    depends_on: [worker1, worker2]
    command: [horovodrun, -np, "2", -H, "worker1:1,worker2:1", python, examples/custom_loop.py]
