# For Kubeflow's MPI Operator: two workers with one GPU each. Put your own registry in `image`.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: hvdtape
spec:
  slotsPerWorker: 1
  # The operator makes a key pair for this job, and mounts it here.
  sshAuthMountPath: /run/secrets/ssh
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - name: launcher
              image: hvdtape:gpu
              # The operator sets both of these through variables that only Open MPI 4 reads.
              args: [mpirun, --hostfile, /etc/mpi/hostfile, --prtemca, prte_keep_fqdn_hostnames, "1",
                     -np, "2", --bind-to, none, python, examples/keras_fit.py]
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: worker
              image: hvdtape:gpu
              args: [sleep, infinity]
              readinessProbe:
                tcpSocket: {port: 2222}
                periodSeconds: 2
              resources:
                limits:
                  nvidia.com/gpu: 1
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: shared-memory
              emptyDir: {medium: Memory}
