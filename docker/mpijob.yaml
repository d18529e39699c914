# For Kubeflow's MPI Operator: two workers with one GPU each. Put your own registry in `image`,
# and make the volume claim `hvdtape-backups`, which all workers can mount.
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
    # After an eviction the launcher fails, and its next start resumes from the backup.
    backoffLimit: 20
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
                     -np, "2", --bind-to, none, python, examples/keras_fit.py,
                     --backup-dir, /backups/job]
    Worker:
      replicas: 2
      template:
        spec:
          # The time for one more step and a backup.
          terminationGracePeriodSeconds: 120
          securityContext: {fsGroup: 10001}
          containers:
            - name: worker
              image: hvdtape:gpu
              args: [worker.sh]
              readinessProbe:
                tcpSocket: {port: 2222}
                periodSeconds: 2
              resources:
                limits:
                  nvidia.com/gpu: 1
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
                - {name: backups, mountPath: /backups}
          volumes:
            - name: shared-memory
              emptyDir: {medium: Memory}
            - name: backups
              persistentVolumeClaim: {claimName: hvdtape-backups}
