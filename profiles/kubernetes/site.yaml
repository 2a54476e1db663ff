# docs/kubernetes.md lists every setting. Put your own in site.local.yaml beside this file, which git ignores.
pools:
  kubernetes:
    backend: kubernetes
    # GPUs are checked against the nodes; any other need is taken on trust.
    provides: ["*"]
    image: ${EVALSHARD_IMAGE}
    claim: ${EVALSHARD_CLAIM}
    # Only if this machine has the claim mounted. Otherwise files travel through a short-lived pod.
    claim_dir: ${EVALSHARD_CLAIM_DIR:-}
