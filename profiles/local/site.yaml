pools:
  local:
    backend: local
    # Cores, memory and GPUs are checked against this machine; any other need is taken on trust.
    provides: ["*"]
