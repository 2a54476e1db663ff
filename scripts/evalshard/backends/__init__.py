"""Each backend is a `Pool` (its settings, and what follows from them) and a `Backend` (its tasks)."""

from importlib import import_module

from evalshard.backends.pool import Pool

# Imported on demand, so that a run pays only for the backends of its site.
POOL_TYPES = {
    "local": "local.pool:LocalPool",
    "slurm": "slurm.pool:SlurmPool",
    "kubernetes": "kubernetes.pool:KubernetesPool",
    "cloudml": "cloudml.pool:CloudMLPool",
    "stock": "local.stock:StockPool",
}


def pool_type(backend: str) -> type[Pool]:
    module, _, name = POOL_TYPES[backend].partition(":")
    kind: type[Pool] = getattr(import_module(f"{__name__}.{module}"), name)
    return kind
