# Runs as it is. Put your cluster's own values in site.local.yaml beside this file, which git ignores.
pools:
  slurm:
    backend: slurm
    # CPUs, memory, GPUs and time are checked against the cluster; any other need is taken on trust.
    provides: ["*"]
    slurm_partition: ${EVALSHARD_SLURM_PARTITION:-}
    slurm_account: ${EVALSHARD_SLURM_ACCOUNT:-}
    # runtime: 4h
    # setup: [module load cuda]
    # container: apptainer exec --nv /shared/images/eval.sif
  # Only for rows whose provider may not be called from the cluster.
  local:
    backend: local
    provides: ["*"]
