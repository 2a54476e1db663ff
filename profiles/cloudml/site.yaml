# Set the variables below, or put your values in site.local.yaml beside this file, which git ignores.
# A row goes to the first pool that provides all its needs.
pools:
  cloudml-cpu: &cpu
    backend: cloudml
    provides: [cpu, python-env, artifact-storage]
    max_active: 3
    image: ${EVALSHARD_CLOUDML_CPU_IMAGE}
    queue_id: ${EVALSHARD_CLOUDML_CPU_QUEUE}
    resource_name: ${EVALSHARD_CLOUDML_CPU_RESOURCE}
    storage:
      volume: ${EVALSHARD_CLOUDML_VOLUME}
      cluster: ${EVALSHARD_CLOUDML_CLUSTER}
      path: ${EVALSHARD_CLOUDML_PATH:-/evalshard}
      secrets_path: ${EVALSHARD_CLOUDML_SECRETS_PATH:-/evalshard-secrets}
      # One of these two: where this machine has the volume mounted, or the address for the transfer tool.
      mounted_at: ${EVALSHARD_CLOUDML_MOUNTED_AT:-}
      console_url: ${EVALSHARD_CLOUDML_CONSOLE_URL:-}
  cloudml-cpu-mujoco:
    <<: *cpu
    provides: [cpu, python-env, artifact-storage, "simulator:mujoco", openai-agents-sdk, "network:configured-endpoint"]
    max_active: 4
    # There is no GPU to render with.
    env: {MUJOCO_GL: osmesa, PYOPENGL_PLATFORM: osmesa, ROBOCLAWS_MOLMOSPACES_MUJOCO_GL: osmesa}
  cloudml-gpu:
    <<: *cpu
    provides: [gpu, python-env, artifact-storage, "simulator:mujoco", "detector:grounding-dino"]
    max_active: 2
    gpus: 1
    image: ${EVALSHARD_CLOUDML_GPU_IMAGE}
    queue_id: ${EVALSHARD_CLOUDML_GPU_QUEUE}
    resource_name: ${EVALSHARD_CLOUDML_GPU_RESOURCE}
    sidecars:
      "detector:grounding-dino":
        command:
          - ${EVALSHARD_CLOUDML_DINO_PYTHON:-/opt/roboclaws/.venv-visual-grounding/bin/python}
          - -m
          - roboclaws.household.visual_grounding_sidecar.service
          - --port={port}
          - --pipeline=real-router
          - --adapter-mode=real
        health_url: http://127.0.0.1:{port}/
        # The service takes only POST, and says so once it is listening.
        health_status: [501]
        env: {VISUAL_GROUNDING_BASE_URL: "http://127.0.0.1:{port}", VISUAL_GROUNDING_DEVICE: cuda}
  # For rows whose provider may only be called from this machine.
  local:
    backend: local
    provides: [cpu, python-env, artifact-storage, "simulator:mujoco", openai-agents-sdk, "network:*"]
